//! Runs real containers, in network and mount namespaces of the test's own.

mod archives;
mod confinement;
mod exec;
mod fixture;
mod images;
mod lifecycle;
mod processes;
mod registry;
mod roles;
mod streams;
mod workload;

use std::process::{Command, ExitCode};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use rustix::mount::MountPropagationFlags;
use rustix::thread::UnshareFlags;

use fixture::Node;

/// Holds the name of the test that a process is to run.
const TEST_VARIABLE: &str = "KEELSON_RUNTIME_TEST";
const HANDLER_VARIABLE: &str = "KEELSON_RUNTIME_HANDLER";

type Test = for<'a> fn(&'a mut Node) -> LocalBoxFuture<'a, ()>;

macro_rules! tests {
    ($($module:ident::$test:ident),* $(,)?) => {
        &[$((concat!(stringify!($module), "::", stringify!($test)), |node| Box::pin($module::$test(node)))),*]
    };
}

const TESTS: &[(&str, Test)] = tests![
    lifecycle::output_and_exit_codes_are_kept,
    lifecycle::bad_requests_fail_and_say_why,
    lifecycle::stopping_signals_and_then_kills,
    lifecycle::pods_outlive_the_runtime,
    lifecycle::a_dead_shim_is_noticed,
    lifecycle::reset_leaves_nothing,
    lifecycle::pods_follow_a_moved_directory,
    lifecycle::reset_needs_no_records,
    lifecycle::pods_start_in_parallel,
    confinement::defaults_confine,
    confinement::the_security_context_is_applied,
    confinement::a_pod_shares_namespaces,
    confinement::volumes_are_mounted,
    confinement::limits_are_enforced,
    confinement::devices_are_filtered_in_the_unified_hierarchy,
    confinement::the_default_filter_applies,
    confinement::local_filters_apply,
    confinement::an_agent_gets_the_notifications,
    confinement::mounts_propagate_as_asked,
    confinement::read_only_can_be_recursive,
    confinement::links_keep_mount_points_in_the_root,
    confinement::a_pods_root_is_not_the_hosts,
    confinement::a_pods_capabilities_end_at_its_namespace,
    confinement::missing_streams_are_not_the_hosts_null,
    confinement::the_command_is_found_without_privilege,
    confinement::the_console_follows_no_link,
    exec::streams_and_exit_codes_arrive,
    exec::a_terminal_is_resized,
    exec::a_time_out_kills_the_command,
    streams::clients_come_and_go,
    streams::input_can_end_with_its_first_client,
    streams::an_attached_terminal_is_resized,
    streams::a_slow_client_holds_nothing_up,
    streams::ports_are_forwarded,
    streams::logs_rotate_while_the_runtime_is_away,
    processes::a_pod_can_share_its_processes,
    processes::processes_are_shared_in_a_user_namespace,
    processes::a_pod_survives_its_init,
    processes::a_container_can_join_another,
    processes::host_processes_end_with_their_container,
    processes::an_abandoned_command_dies_with_its_children,
    processes::limits_change_and_usage_is_counted,
    images::layers_stack,
    images::every_archive_format_imports,
    images::bad_archives_leave_nothing,
    images::layers_stay_while_in_use,
    images::layers_build_on_lower_ones,
    images::an_image_serves_as_a_volume,
    registry::images_are_pulled,
    registry::documents_are_bounded,
    registry::naming_a_layer_does_not_grant_it,
];

/// With `--ignored`, the tests whose names begin so are run with runc as every pod's handler.
const WITH_RUNC: &[&str] = &[
    "lifecycle::output",
    "lifecycle::bad_requests",
    "lifecycle::stopping",
    "lifecycle::pods_outlive",
    "lifecycle::a_dead_shim",
    "lifecycle::reset_leaves",
    "confinement::defaults",
    "confinement::the_security_context",
    "confinement::volumes",
    "confinement::limits",
    "confinement::the_default_filter",
    "confinement::mounts_propagate",
    "confinement::read_only",
    "images::an_image_serves",
    "exec::",
    "streams::",
    "processes::",
];

fn main() -> ExitCode {
    if let Some(code) = keelson_runtime::reexec() {
        return code;
    }
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.split_first().map(|(first, rest)| (first.as_str(), rest)) {
        Some(("act", steps)) => return workload::act(steps),
        Some(("play", role)) => return roles::play(role),
        _ => {}
    }
    if let Ok(name) = std::env::var(TEST_VARIABLE) {
        TESTS.iter().filter(|(known, _)| *known == name).for_each(|(_, test)| run(*test));
        return ExitCode::SUCCESS;
    }

    let skipped: Vec<&String> = args.windows(2).filter(|pair| pair[0] == "--skip").map(|pair| &pair[1]).collect();
    let filter = args.iter().find(|arg| !arg.starts_with('-') && !skipped.contains(arg)).map_or("", String::as_str);
    let is_chosen = |name: &&str| name.contains(filter) && !skipped.iter().any(|part| name.contains(*part));
    let names = TESTS.iter().map(|(name, _)| *name).filter(is_chosen);
    let handler = if args.iter().any(|arg| arg == "--ignored") { "runc" } else { "" };
    let names = names.filter(|name| handler.is_empty() || WITH_RUNC.iter().any(|start| name.starts_with(start)));
    if args.iter().any(|arg| arg == "--list") {
        names.for_each(|name| println!("{name}: test"));
        return ExitCode::SUCCESS;
    }
    if !rustix::process::geteuid().is_root() {
        skip("real containers need root");
        return ExitCode::SUCCESS;
    }
    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.expect("a network namespace");
    let failed = names.filter(|name| !passes(name, handler)).count();
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs a test in a process and a mount namespace of its own.
fn passes(name: &str, handler: &str) -> bool {
    enter_mount_namespace();
    let status = Command::new(std::env::current_exe().unwrap())
        .envs([(TEST_VARIABLE, name), (HANDLER_VARIABLE, handler)])
        .status()
        .unwrap();
    println!("test {name} ... {}", if status.success() { "ok" } else { "FAILED" });
    status.success()
}

fn enter_mount_namespace() {
    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }.expect("a mount namespace");
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
}

fn run(test: Test) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut node = Node::new().await;
        tokio::time::timeout(Duration::from_secs(120), test(&mut node)).await.expect("the test is stuck");
        node.close().await;
    });
}

fn skip(reason: &str) {
    assert!(!std::env::var("CI").is_ok_and(|ci| ci == "true"), "a test cannot be skipped in CI: {reason}");
    println!("skipped: {reason}");
}
