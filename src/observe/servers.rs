//! The thread that serves health and metrics, apart from the sync loop and the watches.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::Observer;
use super::descriptors::Budget;
use super::health_checks::Listeners;
use super::http::{self, Pool};
use super::routes::{Port, Routes};
use super::view::Question;

/// The nice value of the threads that write long replies, so that the sync loop comes first.
const REPLY_NICENESS: i32 = 10;

pub fn start(observer: &Arc<Observer>, questions: mpsc::Sender<Question>) -> anyhow::Result<()> {
    let budget = Budget::claim()?;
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
