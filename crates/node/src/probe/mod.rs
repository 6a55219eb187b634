//! Hooks and probes: runs them, and follows a container's health.

mod http;
mod schedule;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_primitives::IntOrString;
use keelson_runtime::Error;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::schedule::{Purpose, Schedule};
use crate::context::Context;
use crate::lifecycle::state::Health;
use crate::pod::Pod;
use crate::pod::spec::{Container, Handler, Probe};

/// How much of a command's output goes into an event.
const MAX_OUTPUT_BYTES: usize = 1024;

/// Whether a handler passed, or else why it could not be run at all.
type Outcome = Result<Result<(), String>, String>;

/// A running container.
pub struct Target {
    pub context: Arc<Context>,
    pub pod: Arc<Pod>,
    pub index: usize,
    pub id: String,
    pub address: IpAddr,
}

impl Target {
    fn spec(&self) -> &Container {
        self.pod.container(self.index)
    }

    /// Takes the container on from `health`, reporting each change, until it fails or nothing is left to watch.
    pub async fn supervise(self, mut health: Health, started_at: Timestamp, report: impl Fn(Health) + Sync) {
        let spec = self.spec();
        let age = Duration::try_from(Timestamp::now().duration_since(started_at)).unwrap_or_default();
        let clock = Clock { then: Instant::now(), age };
        let failed = |what: &str, probe: &Probe| Health::Failed {
            why: format!("Container {} failed {what} probe, will be restarted", spec.name),
            grace_seconds: probe.termination_grace_period_seconds,
        };
        if health == Health::Hooked {
            if !self.hook(&spec.lifecycle.post_start, "PostStart").await {
                return report(Health::Failed { why: "FailedPostStartHook".to_owned(), grace_seconds: None });
            }
            health = Health::Starting;
        }
        if let (Health::Starting, Some(probe)) = (&health, &spec.startup_probe) {
            report(Health::Starting);
            if !self.watch(probe, Purpose::Startup, None, clock).await {
                return report(failed("startup", probe));
            }
        }
        let readiness = async {
            let mut ready = health == Health::Ready || spec.readiness_probe.is_none();
            loop {
                report(if ready { Health::Ready } else { Health::Started });
                let Some(probe) = &spec.readiness_probe else { return };
                ready = self.watch(probe, Purpose::Readiness, Some(ready), clock).await;
            }
        };
        let Some(probe) = &spec.liveness_probe else { return readiness.await };
        tokio::select! {
            _ = self.watch(probe, Purpose::Liveness, Some(true), clock) => report(failed("liveness", probe)),
            () = async { readiness.await; std::future::pending().await } => {}
        }
    }

    /// Probes until there is a verdict other than `believed`.
    async fn watch(&self, probe: &Probe, purpose: Purpose, believed: Option<bool>, clock: Clock) -> bool {
        let mut schedule = Schedule::new(probe, purpose, believed == Some(true), clock.age());
        loop {
            clock.reach(schedule.next()).await;
            let limit = Duration::from_secs(probe.timeout_seconds.max(1).into());
            let result = match self.probe(&probe.handler, limit).await {
                Ok(result) => result,
                // As upstream, a probe that could not be run says nothing about the container.
                Err(cause) => {
                    if schedule.skip(clock.age()) {
                        self.warn(
                            "Unhealthy",
                            format!("{purpose:?} probe errored and resulted in unknown state: {cause}"),
                        );
                    }
                    continue;
                }
            };
            let finding = schedule.record(result.is_ok(), clock.age());
            if let (Err(cause), true) = (result, finding.counted) {
                self.warn("Unhealthy", format!("{purpose:?} probe failed: {cause}"));
            }
            if let Some(verdict) = finding.verdict.filter(|verdict| Some(*verdict) != believed) {
                return verdict;
            }
        }
    }

    /// Runs a lifecycle hook, if there is one, and says whether all went well.
    pub async fn hook(&self, handler: &Option<Handler>, name: &str) -> bool {
        let Some(handler) = handler else { return true };
        let outcome = match handler {
            Handler::HttpGet(get) => {
                async { Ok(http::call_hook(get, &self.authority(&get.host, &get.port)?).await) }.await
            }
            Handler::TcpSocket { .. } => Err("a hook cannot be a tcpSocket".to_owned()),
            _ => self.perform(handler).await,
        };
        let failure = outcome.and_then(|result| result).err();
        // As upstream, a hook over HTTP needs an answer, but not a good one.
        let Some(cause) = failure.filter(|cause| !cause.starts_with(http::BAD_STATUS)) else { return true };
        // What a hook prints may be secret, so it stays out of the event, as upstream.
        let (pod, container) = (&self.pod.metadata.name, &self.spec().name);
        tracing::warn!("the {name} hook of container {container} in pod {pod} failed: {cause:?}");
        self.warn(&format!("Failed{name}Hook"), format!("{name}Hook failed"));
        false
    }

    async fn probe(&self, handler: &Handler, limit: Duration) -> Outcome {
        let Handler::Exec { command } = handler else {
            let late = |_| Ok(Err(format!("context deadline exceeded (timed out after {limit:?})")));
            return timeout(limit, self.perform(handler)).await.unwrap_or_else(late);
        };
        // As upstream, only variables with a literal value are expanded here.
        let literals = self.spec().env.iter().map(|variable| (variable.name.clone(), variable.value.clone())).collect();
        self.exec(command.iter().map(|word| crate::launch::expand(word, &literals)).collect(), Some(limit)).await
    }

    async fn perform(&self, handler: &Handler) -> Outcome {
        Ok(match handler {
            Handler::Exec { command } => self.exec(command.clone(), None).await?,
            Handler::HttpGet(get) => http::get(get, &self.authority(&get.host, &get.port)?).await,
            Handler::Grpc { port, service } => {
                http::check_grpc(&self.authority("", &i32::from(*port).into())?, service).await
            }
            Handler::TcpSocket { host, port } => {
                let authority = self.authority(host, port)?;
                TcpStream::connect(&authority).await.map(drop).map_err(|error| format!("dial tcp {authority}: {error}"))
            }
            Handler::Sleep { seconds } => {
                sleep(Duration::from_secs(*seconds)).await;
                Ok(())
            }
        })
    }

    /// The runtime keeps the time, since only it can kill the command.
    async fn exec(&self, command: Vec<String>, limit: Option<Duration>) -> Outcome {
        let line = command.join(" ");
        let output = match self.context.runtime.exec_sync(&self.id, command, limit).await {
            Ok(output) => output,
            Err(Error::TimedOut(limit)) => {
                return Ok(Err(format!("command timed out: {line:?} timed out after {limit:?}")));
            }
            Err(error) => return Err(error.to_string()),
        };
        let mut printed = [output.stdout, output.stderr].concat();
        printed.truncate(MAX_OUTPUT_BYTES);
        Ok(if output.exit_code == 0 { Ok(()) } else { Err(String::from_utf8_lossy(&printed).into_owned()) })
    }

    /// `HOST:PORT`, where the host defaults to the pod and the port may be one that the container names.
    fn authority(&self, host: &str, port: &IntOrString) -> Result<String, String> {
        let port = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => {
                let named = self.spec().ports.iter().find(|port| port.name == *name);
                named.ok_or_else(|| format!("port {name} not found"))?.container_port.into()
            }
        };
        let host = if host.is_empty() { self.address.to_string() } else { host.to_owned() };
        Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    fn warn(&self, reason: &str, message: String) {
        self.context.recorder.warning(self.pod.container_reference(self.index), reason, message);
    }
}

/// Tells a container's age by a clock that cannot be set.
#[derive(Clone, Copy)]
struct Clock {
    then: Instant,
    age: Duration,
}

impl Clock {
    fn age(self) -> Duration {
        self.age + self.then.elapsed()
    }

    async fn reach(self, age: Duration) {
        if age > self.age() {
            sleep_until(self.then + (age - self.age)).await;
        }
    }
}
