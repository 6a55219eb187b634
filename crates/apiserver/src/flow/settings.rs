//! The limits that an operator can change.

use std::time::Duration;

use http::Uri;
use keelson_primitives::Status;

use crate::wire::query::Query;

/// How much a server takes on.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether FlowSchemas and priority levels divide the seats. If not, reads and writes each have a plain limit.
    pub priority_and_fairness: bool,
    /// With the next, the server's seats. As a plain limit, 0 means none.
    pub max_requests_inflight: u32,
    /// The same for requests that write.
    pub max_mutating_requests_inflight: u32,
    /// The longest that a request may take, unless it is a watch or a stream. It may queue for a quarter of that.
    pub request_timeout: Duration,
    /// A watch with no timeout of its own lasts between this and twice as long.
    pub min_watch_timeout: Duration,
    /// Requests at once on one HTTP/2 connection.
    pub max_streams_per_connection: u32,
    /// Open connections. Half the process's limit on open files is a further bound.
    pub max_connections: usize,
    /// Open connections from one address that nobody has authenticated on. All addresses get four times as many.
    pub max_unauthenticated_connections: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            priority_and_fairness: true,
            max_requests_inflight: 400,
            max_mutating_requests_inflight: 200,
            request_timeout: Duration::from_secs(60),
            min_watch_timeout: Duration::from_secs(1800),
            // A client keeps all its watches on one connection, and a node has one for each ConfigMap and Secret in use.
            max_streams_per_connection: 4096,
            max_connections: 20_000,
            max_unauthenticated_connections: 1024,
        }
    }
}

impl Settings {
    pub(super) fn seats(&self) -> u32 {
        self.max_requests_inflight.saturating_add(self.max_mutating_requests_inflight)
    }

    /// How long a request may take. A positive `timeout` parameter can shorten that, but not extend it.
    pub(crate) fn patience(&self, url: &Uri) -> Result<Duration, Status> {
        let longest = self.request_timeout;
        let query = Query::parse(url.query().filter(|query| query.contains("timeout=")).unwrap_or_default());
        let Some(text) = query.get("timeout").filter(|text| !text.is_empty()) else { return Ok(longest) };
        let nanos = keelson_schema::parse_duration(text).ok_or_else(|| {
            let fault = format!("time: invalid duration {text:?}");
            Status::bad_request(format!("invalid timeout specified in the request URL - {fault}"))
        })?;
        Ok(if nanos > 0 { Duration::from_nanos(nanos.unsigned_abs()).min(longest) } else { longest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_gets_a_minute_at_most() {
        for (query, seconds) in [("", 60), ("timeout=", 60), ("timeout=0s", 60), ("timeout=5s", 5), ("timeout=1h", 60)]
        {
            let url = format!("/api?{query}").parse().unwrap();
            assert_eq!(Settings::default().patience(&url).unwrap(), Duration::from_secs(seconds), "{query}");
        }
    }
}
