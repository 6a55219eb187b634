//! `/healthz`, `/livez` and `/readyz`. The checks have upstream's names, which probes and alerts refer to.

use std::time::Duration;

use http::header::X_CONTENT_TYPE_OPTIONS;
use http::{HeaderValue, StatusCode};
use keelson_primitives::Status;

use crate::server::Shared;
use crate::wire::body::{self, Response};
use crate::wire::query::Query;

pub const PROBES: [&str; 3] = ["healthz", "livez", "readyz"];
const STORE_DEADLINE: Duration = Duration::from_secs(2);

/// The names of a probe's checks.
pub fn checks(probe: &str) -> &'static [&'static str] {
    if probe == "readyz" { &["ping", "etcd", "etcd-readiness", "shutdown"] } else { &["ping", "etcd"] }
}

/// `etcd` stands for the store, whichever keeps the state.
pub async fn passes(server: &Shared, check: &str) -> bool {
    match check {
        "etcd" | "etcd-readiness" => tokio::time::timeout(STORE_DEADLINE, server.store.ping()).await == Ok(true),
        "shutdown" => !server.stopping.is_cancelled(),
        _ => true,
    }
}

/// `only` names a single check, or is empty for all of them.
pub async fn serve(server: &Shared, probe: &str, only: &str, query: &Query<'_>) -> Result<Response, Status> {
    let (passed, text) = match only {
        "" => report(server, probe, query).await,
        _ if !checks(probe).contains(&only) => return Err(Status::no_such_path()),
        _ if passes(server, only).await => (true, "ok".to_owned()),
        _ => (false, format!("internal server error: the {only} check failed\n")),
    };
    let code = if passed { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    let mut response = body::whole(code, "text/plain; charset=utf-8", text);
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}

async fn report(server: &Shared, probe: &str, query: &Query<'_>) -> (bool, String) {
    let excluded: Vec<_> = query.all("exclude").collect();
    let (mut passed, mut lines) = (true, String::new());
    for check in checks(probe) {
        lines += &if excluded.contains(check) {
            format!("[+]{check} excluded: ok\n")
        } else if passes(server, check).await {
            format!("[+]{check} ok\n")
        } else {
            passed = false;
            format!("[-]{check} failed: reason withheld\n")
        };
    }
    let unknown: Vec<_> =
        excluded.iter().filter(|it| !checks(probe).contains(it)).map(|it| format!("{it:?}")).collect();
    if !unknown.is_empty() {
        lines += &format!("warn: some health checks cannot be excluded: no matches for {}\n", unknown.join(","));
    }
    match (passed, query.get("verbose")) {
        (true, None) => (true, "ok".to_owned()),
        (true, Some(_)) => (true, format!("{lines}{probe} check passed\n")),
        (false, _) => (false, format!("{lines}{probe} check failed\n")),
    }
}
