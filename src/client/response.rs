//! Sends one request, and reads its body without ever waiting for long.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::header::RETRY_AFTER;
use http::{Request, Version};
use http_body_util::{BodyDataStream, BodyExt};
use kube::Client;
use kube::client::Body;
use kube::core::Status;

use super::fault::{Fault, Operation, root_cause};
use crate::model::quote;

/// A server that sends nothing for this long is taken for dead. TCP keepalive would not do: the
/// kernel of a hung server, or a load balancer before a dead one, still answers it.
pub const SILENCE: Duration = Duration::from_secs(55);

/// Far above the JSON of the largest object that etcd stores by default, at 1.5 MiB.
const LARGEST_OBJECT: usize = 64 << 20;

/// Tells the client that its connections or credentials have failed. It comes with each response,
/// since a body can fail long after the request succeeded.
#[derive(Clone, Default)]
pub struct Suspicion(Arc<AtomicBool>);

impl Suspicion {
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// The body of a successful response.
pub struct Chunks {
    pub operation: Operation,
    /// The connection is HTTP/2, so it fails by itself when the server stops answering pings.
    pub is_pinged: bool,
    /// How long to wait for each chunk.
    pub timeout: Duration,
    body: BodyDataStream<Body>,
    suspicion: Suspicion,
}

impl Chunks {
    pub async fn request(
        client: &Client,
        operation: Operation,
        request: Result<Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Self, Fault> {
        let request = request.map_err(|error| operation.broken(error))?;
        let response = client.send(request.map(Body::from)).await;
        let response = response.map_err(|error| operation.broken(root_cause(&error)))?;
        let (mut head, body) = response.into_parts();
        let chunks = Self {
            operation,
            is_pinged: head.version == Version::HTTP_2,
            timeout: SILENCE,
            body: body.into_data_stream(),
            suspicion: head.extensions.remove().unwrap_or_default(),
        };
        if head.status.is_success() {
            return Ok(chunks);
        }
        // A proxy on the way answers in text or HTML.
        let body = chunks.collect().await?;
        let status = serde_json::from_slice(&body)
            .unwrap_or_else(|_| Status::failure(&quote(String::from_utf8_lossy(&body).trim()), ""));
        let mut fault = operation.refused(status.with_code(head.status.as_u16()));
        let asked = head
            .headers
            .get(RETRY_AFTER)
            .and_then(|text| text.to_str().ok()?.parse().ok());
        fault.retry_after = Duration::from_secs(asked.unwrap_or(0)).min(SILENCE);
        Err(fault)
    }

    /// `held` is how much of an unfinished object the caller already has. Loses nothing when
    /// cancelled.
    pub async fn next(&mut self, held: usize) -> Result<Option<Bytes>, Fault> {
        let why = if held > LARGEST_OBJECT {
            format!("an object is larger than {} MiB", LARGEST_OBJECT >> 20)
        } else {
            match tokio::time::timeout(self.timeout, self.body.next()).await {
                Ok(None) => return Ok(None),
                Ok(Some(Ok(chunk))) => return Ok(Some(chunk)),
                // A ping that gets no answer shows only as a broken connection.
                Ok(Some(Err(error))) if self.is_pinged => {
                    format!("the API server went away or silent: {}", root_cause(&error))
                }
                Ok(Some(Err(error))) => format!("the answer broke off: {}", root_cause(&error)),
                Err(_) => format!("the API server was silent for {} s", self.timeout.as_secs()),
            }
        };
        self.suspicion.raise();
        Err(self.operation.broken(why))
    }

    async fn collect(mut self) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        while let Some(chunk) = self.next(body.len()).await? {
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }
}

/// Makes a request whose answer is small. `verb` and `resource` name it in a fault.
pub async fn fetch(
    client: &Client,
    verb: &'static str,
    resource: &'static str,
    request: Result<Request<Vec<u8>>, kube::core::request::Error>,
) -> Result<Vec<u8>, Fault> {
    let chunks = Chunks::request(client, Operation { verb, resource }, request).await?;
    chunks.collect().await
}
