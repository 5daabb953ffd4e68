//! How a request reads the sync loop's state, without sharing it between threads.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use crate::model::ObjectId;
use crate::plan::{Cluster, NodeView, Plan};

const DEADLINE: Duration = Duration::from_secs(20);

/// What the sync loop knows between two commits.
pub trait View {
    fn cluster(&self) -> &Cluster;
    /// The Service's plan as the kernel last acknowledged it.
    fn acknowledged(&self, id: &ObjectId) -> Option<Arc<Plan>>;
    /// Whether the Service has changed in a way that the kernel does not have yet.
    fn is_pending(&self, id: &ObjectId) -> bool;
    fn node(&self) -> Arc<NodeView>;
}

/// The sync loop runs it between commits, so it must be short.
pub type Question = Box<dyn FnOnce(&dyn View) + Send>;

#[derive(Debug, thiserror::Error)]
#[error("the sync loop is not answering")]
pub struct Unanswered;

/// The asking end. However many clients there are, the loop has one question before it at most.
pub struct SyncLoop(tokio::sync::Mutex<mpsc::Sender<Question>>);

impl SyncLoop {
    pub fn new(questions: mpsc::Sender<Question>) -> Self {
        Self(questions.into())
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&dyn View) -> T + Send + 'static,
    ) -> Result<T, Unanswered> {
        let exchange = async {
            let questions = self.0.lock().await;
            let (sender, answer) = oneshot::channel();
            let question: Question = Box::new(move |view| {
                if !sender.is_closed() {
                    let _gone = sender.send(question(view));
                }
            });
            questions.send(question).await.ok()?;
            answer.await.ok()
        };
        let answer = tokio::time::timeout(DEADLINE, exchange).await;
        answer.ok().flatten().ok_or(Unanswered)
    }
}
