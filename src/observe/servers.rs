//! The thread that serves health and metrics, apart from the sync loop and the watches.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::Observer;
use super::health_checks::Listeners;
use super::http::{self, Pool};
use super::routes::{Port, Routes};
use super::view::Question;

/// Descriptors that the servers leave to the rest of the daemon.
const RESERVED_DESCRIPTORS: usize = 160;
/// The nice value of the threads that write long replies, so that the sync loop comes first.
const REPLY_NICENESS: i32 = 10;

/// How the limit on open files is shared out.
struct Budget {
    health_connections: usize,
    /// For the metrics port, and as many for the status port. Each may take a thread.
    report_connections: usize,
    health_check_connections: usize,
    health_check_listeners: usize,
}

impl Budget {
    fn new(limit: usize) -> Self {
        let unit = (limit / 64).clamp(2, 32);
        let (health, report, health_check) = (4 * unit, unit, 8 * unit);
        let others = RESERVED_DESCRIPTORS + health + 2 * report + health_check;
        Self {
            health_connections: health,
            report_connections: report,
            health_check_connections: health_check,
            health_check_listeners: limit.saturating_sub(others).max(unit),
        }
    }
}

pub fn start(observer: &Arc<Observer>, questions: mpsc::Sender<Question>) -> anyhow::Result<()> {
    let budget = Budget::new(raise_limit_on_open_files()?);
    let settings = &observer.settings;
    let mut ports = Vec::new();
    for (port, address, connections) in [
        (
            Port::Health,
            settings.healthz_address,
            budget.health_connections,
        ),
        (
            Port::Metrics,
            settings.metrics_address,
            budget.report_connections,
        ),
        (
            Port::Status,
            settings.status_address,
            budget.report_connections,
        ),
    ] {
        let Some(address) = address else { continue };
        let purpose = port.name();
        // The flag is kube-proxy's, and speaks only of the ports that kube-proxy has.
        let must_bind = settings.bind_address_hard_fail && !matches!(port, Port::Status);
        let bound = match http::bind(address) {
            Ok(listener) => Some(listener),
            Err(error) if must_bind => {
                return Err(error).context(format!("cannot serve {purpose} on {address}"));
            }
            Err(error) => {
                tracing::warn!("cannot serve {purpose} on {address}, and will retry: {error}");
                None
            }
        };
        ports.push((port, address, connections, bound));
    }

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(2 * budget.report_connections)
        .thread_name("http-reply")
        // On Linux this sets the calling thread's priority alone. A failure costs only latency.
        .on_thread_start(|| _ = rustix::process::setpriority_process(None, REPLY_NICENESS))
        .build()?;

    let routes = Arc::new(Routes::new(observer.clone(), questions));
    for (port, address, connections, bound) in ports {
        let routes = routes.clone();
        runtime.spawn(async move {
            let listener = listen(address, bound).await;
            tracing::info!("serving {} on {address}", port.name());
            let answer = move |request| routes.clone().answer(port, request);
            Pool::new(connections).serve(listener, answer).await;
        });
    }

    let pool = Pool::new(budget.health_check_connections);
    let health_checks = Listeners::follow(observer.clone(), pool, budget.health_check_listeners);
    std::thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(health_checks))?;
    Ok(())
}

/// Returns the limit that is then in force.
fn raise_limit_on_open_files() -> nix::Result<usize> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    Ok(limit.try_into().unwrap_or(usize::MAX))
}

/// Waits for an address that the proxy we replace may still hold.
async fn listen(address: SocketAddr, mut bound: Option<std::net::TcpListener>) -> TcpListener {
    loop {
        if let Some(Ok(listener)) = bound.map(TcpListener::from_std) {
            return listener;
        }
        tokio::time::sleep(http::BIND_RETRY).await;
        bound = http::bind(address).ok();
    }
}
