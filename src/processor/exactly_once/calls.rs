//! How the loop calls the application: over a channel, to a second future of the same task.
//!
//! The consumer's listener runs in another task and cannot borrow the handler. Nor can the compiler
//! prove a future `Send` that calls an async closure through a trait of ours.

use std::{convert::Infallible, future::pending, panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tracing::{Instrument, Span};

use super::{Output, Transform};
use crate::{
    consumer::{Callback, Records},
    error::{BoxError, Error},
    processor::Verdict,
    types::TopicPartition,
};

pub(super) enum ApplicationCall {
    Handle(Arc<Records>, Arc<Output>),
    Committed,
    Aborted(Error),
    Rebalance(Callback, Vec<TopicPartition>),
}

pub(super) struct CallFailure {
    pub(super) verdict: Verdict,
    pub(super) cause: Error,
}

/// The caller's side of a call.
struct CallReply {
    /// The span that it was made in.
    span: Span,
    result: oneshot::Sender<Result<(), CallFailure>>,
}

#[derive(Clone)]
pub(super) struct ApplicationHandle(mpsc::Sender<(ApplicationCall, CallReply)>);

pub(super) struct ApplicationCalls(mpsc::Receiver<(ApplicationCall, CallReply)>);

pub(super) fn channel() -> (ApplicationHandle, ApplicationCalls) {
    let (sender, receiver) = mpsc::channel(1);
    (ApplicationHandle(sender), ApplicationCalls(receiver))
}

impl ApplicationHandle {
    /// A hook that the application does not have succeeds.
    pub(super) async fn call(&self, call: ApplicationCall) -> Result<(), CallFailure> {
        let (result, answer) = oneshot::channel();
        let span = Span::current();
        let reply = CallReply { span, result };
        // The other end closes only with the loop, which only the listener can outlive.
        _ = self.0.send((call, reply)).await;
        answer.await.unwrap_or(Ok(()))
    }
}

impl ApplicationCalls {
    pub(super) async fn serve_closure(
        mut self,
        mut handler: impl AsyncFnMut(&Records, &Output) -> Result<(), BoxError>,
    ) -> Infallible {
        loop {
            let (records, output, reply) = self.next_to_handle().await;
            let call = async { handler(&records, &output).await.map_err(to_retry) };
            reply.answer("the handler", call).await;
        }
    }

    pub(super) async fn serve_clones(
        mut self,
        handler: impl AsyncFnOnce(&Records, &Output) -> Result<(), BoxError> + Clone,
    ) -> Infallible {
        loop {
            let (records, output, reply) = self.next_to_handle().await;
            let handler = handler.clone();
            let call = async { handler(&records, &output).await.map_err(to_retry) };
            reply.answer("the handler", call).await;
        }
    }

    pub(super) async fn serve_transform(mut self, mut transform: impl Transform) -> Infallible {
        loop {
            let (call, reply) = self.next().await;
            let name = match call {
                ApplicationCall::Handle(..) => "the handler",
                _ => "a hook",
            };
            reply
                .answer(name, call_transform(&mut transform, call))
                .await;
        }
    }

    async fn next(&mut self) -> (ApplicationCall, CallReply) {
        match self.0.recv().await {
            Some(call) => call,
            None => pending().await,
        }
    }

    async fn next_to_handle(&mut self) -> (Arc<Records>, Arc<Output>, CallReply) {
        loop {
            if let (ApplicationCall::Handle(records, output), reply) = self.next().await {
                return (records, output, reply);
            }
        }
    }
}

/// A failure whose cause is not worded yet.
struct ApplicationError(Verdict, BoxError);

fn to_retry(cause: BoxError) -> ApplicationError {
    ApplicationError(Verdict::Retry, cause)
}

async fn call_transform(
    transform: &mut impl Transform,
    call: ApplicationCall,
) -> Result<(), ApplicationError> {
    let result = match call {
        ApplicationCall::Handle(records, output) => transform.transform(&records, &output).await,
        ApplicationCall::Committed => {
            transform.on_committed();
            Ok(())
        }
        ApplicationCall::Aborted(cause) => {
            transform.on_aborted(&cause);
            Ok(())
        }
        ApplicationCall::Rebalance(Callback::Assigned, partitions) => {
            transform.on_partitions_assigned(&partitions).await
        }
        ApplicationCall::Rebalance(Callback::Revoked | Callback::Lost, partitions) => {
            transform.on_partitions_revoked(&partitions).await
        }
    };
    result.map_err(|error| ApplicationError(transform.classify(&error), error.into()))
}

impl CallReply {
    async fn answer(self, name: &str, call: impl Future<Output = Result<(), ApplicationError>>) {
        let result = caught(name, call).instrument(self.span).await;
        _ = self.result.send(result);
    }
}

async fn caught(
    name: &str,
    call: impl Future<Output = Result<(), ApplicationError>>,
) -> Result<(), CallFailure> {
    let (verdict, cause) = match AssertUnwindSafe(call).catch_unwind().await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(ApplicationError(verdict, cause))) => {
            let error = Error::from_application(name, cause);
            (
                if error.is_outage() {
                    Verdict::Outage
                } else {
                    verdict
                },
                error,
            )
        }
        Err(panic) => (Verdict::Retry, Error::from_panic(name, &*panic)),
    };
    Err(CallFailure { verdict, cause })
}
