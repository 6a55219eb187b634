//! Programs for containers that need more than a list of steps: children, sockets or a lot of output.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

/// The arguments that have a container play a role.
pub fn role(words: &str) -> Vec<String> {
    ["play"].into_iter().chain(words.split(' ')).map(str::to_owned).collect()
}

pub fn play(words: &[String]) -> ExitCode {
    match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        // Once a line of input arrives, prints numbered lines of a kibibyte.
        ["flood", count] => {
            println!("waiting");
            io::stdin().read_line(&mut String::new()).unwrap();
            let mut output = io::BufWriter::new(io::stdout());
            (0..count.parse().unwrap()).for_each(|number: u32| writeln!(output, "{number:01023}").unwrap());
        }
        // Starts a child in a session of its own, and then waits or leaves.
        ["parent", then] => {
            let mut child = Command::new("/keelson");
            child.args(["act", "wait"]).stdout(Stdio::null()).stderr(Stdio::null());
            // SAFETY: `setsid` may be called between fork and exec.
            unsafe { child.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
            drop(child.spawn());
            println!("waiting");
            if *then == "waits" {
                return crate::workload::act(&["wait".into()]);
            }
        }
        // Prints the pids that it can see, but for its own.
        ["ps"] => {
            let names = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
            let pids = names.filter_map(|name| name.to_str()?.parse::<u32>().ok());
            pids.filter(|pid| *pid != std::process::id()).for_each(|pid| println!("{pid}"));
        }
        ["echo", address] => {
            let listener = TcpListener::bind(address).unwrap();
            println!("waiting");
            listener.incoming().flatten().for_each(|peer| drop(io::copy(&mut &peer, &mut &peer)));
        }
        other => panic!("unknown role {other:?}"),
    }
    ExitCode::SUCCESS
}
