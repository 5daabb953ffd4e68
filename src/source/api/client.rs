//! A client that follows rotating credentials, and reports what it does.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow};
use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::BodyExt;
use kube::Client;
use kube::client::Body;
use tokio::sync::Mutex;
use tower::BoxError;

use super::access::Access;
use super::contact::Contact;
use super::transport;
use crate::client::{SILENCE, Suspicion, root_cause};
use crate::observe::Observer;

const AGENT: &str = concat!("kube-sluice/", env!("CARGO_PKG_VERSION"));
const CLUSTER_IP_HINT: &str = "; if that is the ClusterIP of the `kubernetes` Service, nothing \
    serves it until a proxy runs: give the API server's real address with --master, a \
    kubeconfig, or KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT";

pub async fn connect(access: Access, observer: Option<Arc<Observer>>) -> anyhow::Result<Client> {
    let contact = observer.map(Contact::new);
    let session = Session::open(access.clone(), contact.clone()).await?;
    let namespace = session.client.default_namespace().to_owned();
    let link = Arc::new(Link {
        access,
        contact,
        session: Mutex::new(session),
    });
    let service = tower::service_fn(move |request| {
        let link = link.clone();
        async move {
            let session = link.session().await;
            let contact = link.contact.as_deref();
            let observer = contact.map(|contact| &*contact.observer);
            let mut response = session.send(request, observer).await?;
            response.extensions_mut().insert(session.suspicion.clone());
            let granted = match contact {
                Some(contact) if response.status().is_success() => Some(contact.granted()),
                _ => None,
            };
            // The body owns `granted` by way of this closure, so the two are dropped together.
            let hold = move |_: &_| _ = granted.is_some();
            Ok::<_, BoxError>(response.map(|body| body.inspect_frame(hold)))
        }
    });
    Ok(Client::new(service, namespace))
}

struct Link {
    access: Access,
    contact: Option<Arc<Contact>>,
    session: Mutex<Arc<Session>>,
}

impl Link {
    /// Reading everything again after a failure picks up a new CA, client certificate, inline
    /// token or address, and drops pooled connections that may be dead.
    async fn session(&self) -> Arc<Session> {
        let mut session = self.session.lock().await;
        if session.suspicion.take() {
            match Session::open(self.access.clone(), self.contact.clone()).await {
                Ok(fresh) => *session = fresh,
                Err(error) => tracing::warn!("keeping the old credentials: {error:#}"),
            }
        }
        session.clone()
    }
}

/// The connections made from one reading of the configuration.
struct Session {
    client: Client,
    server: Uri,
    /// Follows the cause when the server cannot be reached.
    hint: String,
    /// Read for each request. `kube` would keep a stale token for a minute, and cannot send one
    /// that ends in a newline.
    token_file: Option<String>,
    suspicion: Suspicion,
}

impl Session {
    async fn open(access: Access, contact: Option<Arc<Contact>>) -> anyhow::Result<Arc<Self>> {
        // Building a client may run a credential plugin.
        tokio::task::spawn_blocking(move || {
            let mut config = access.load()?;
            let agent = HeaderValue::from_static(AGENT);
            config.headers.push((USER_AGENT, agent));
            let token_file = config.auth_info.token_file.take();
            if let Some(path) = &token_file {
                bearer(path)?;
                config.auth_info.token = None;
            }
            let server = config.cluster_url.clone();
            let proxy = config.proxy_url.as_ref().and_then(Uri::host);
            let hint = match proxy {
                Some(proxy) => format!("; it is reached through the proxy {proxy}"),
                None if access.is_cluster_ip(&server) => CLUSTER_IP_HINT.to_owned(),
                None => String::new(),
            };
            Ok(Arc::new(Self {
                client: transport::client(config, contact)
                    .map_err(|error| anyhow!("cannot make a client for {server}: {error:#}"))?,
                hint,
                server,
                token_file,
                suspicion: Suspicion::default(),
            }))
        })
        .await?
    }

    async fn send(
        &self,
        mut request: Request<Body>,
        observer: Option<&Observer>,
    ) -> anyhow::Result<Response<Body>> {
        if let Some(path) = &self.token_file {
            request.headers_mut().insert(AUTHORIZATION, bearer(path)?);
        }
        let method = request.method().clone();
        let began = Instant::now();
        let outcome = match tokio::time::timeout(SILENCE, self.client.send(request)).await {
            Ok(outcome) => outcome.map_err(|error| root_cause(&error)),
            Err(_) => Err(format!("silent for {} s", SILENCE.as_secs())),
        };
        let status = outcome.as_ref().ok().map(Response::status);
        if let Some(observer) = observer {
            let host = self.server.authority().map_or("", |host| host.as_str());
            let code = status.map(|status| status.as_u16());
            observer.api_request(host, method.as_str(), code, began.elapsed());
        }
        if status.is_none_or(|status| status == StatusCode::UNAUTHORIZED) {
            self.suspicion.raise();
        }
        outcome.map_err(|cause| {
            let server = &self.server;
            let hint = &self.hint;
            anyhow!("cannot reach the API server at {server}: {cause}{hint}")
        })
    }
}

fn bearer(token_file: &str) -> anyhow::Result<HeaderValue> {
    let token = std::fs::read_to_string(token_file)
        .map_err(|error| anyhow!("cannot read the token file {token_file:?}: {error}"))?;
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))
        .ok()
        .with_context(|| format!("{token_file:?} does not hold a token"))?;
    header.set_sensitive(true);
    Ok(header)
}
