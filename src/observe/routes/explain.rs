//! `/explain`, which traces one connection through the plans that the kernel has acknowledged.

use std::sync::Arc;

use ::http::StatusCode;
use serde::Deserialize;

use super::Routes;
use crate::observe::http::{self, Request, Response};
use crate::observe::lock;
use crate::report::explain::{self, explain};

#[derive(Deserialize)]
struct Query {
    /// An [`explain::Request`], as JSON.
    q: String,
}

pub async fn answer(routes: Arc<Routes>, request: &Request) -> Response {
    let question = match parse(request.query()) {
        Ok(question) => question,
        Err(error) => return http::text(StatusCode::BAD_REQUEST, format!("{error}\n")),
    };
    let observer = routes.observer.clone();
    let waiting_for = lock(&observer.health).waiting_for();
    if !waiting_for.is_empty() {
        let why = format!("the daemon is waiting for {}\n", waiting_for.join(", "));
        return http::text(StatusCode::SERVICE_UNAVAILABLE, why);
    }
    let answer = routes.sync_loop.ask(move |view| {
        let plan_of = |id: &_| view.acknowledged(id);
        explain(
            view.cluster(),
            &observer.settings.node_name,
            &view.node(),
            &plan_of,
            &question,
        )
    });
    match answer.await {
        Ok(Ok(answer)) => http::stream("application/json", move |out| {
            Ok(serde_json::to_writer(out, &answer)?)
        }),
        Ok(Err(why)) => http::text(StatusCode::UNPROCESSABLE_ENTITY, format!("{why}\n")),
        Err(why) => http::text(StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    }
}

fn parse(query: &str) -> anyhow::Result<explain::Request> {
    let Query { q } = serde_urlencoded::from_str(query)?;
    Ok(serde_json::from_str(&q)?)
}
