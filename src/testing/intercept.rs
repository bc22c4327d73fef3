//! Lets this crate's own tests watch any request, and decide what becomes of it.

use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::sync::Notify;

use super::{
    Cluster,
    broker::apis::Api,
    server::{ReceivedRequest, RequestOutcome},
};
use crate::{
    error::ErrorCode,
    protocol::Request,
    runtime::{self, lock},
};

/// How long a test waits for a request before it fails, so that it does not spin for ever on a
/// paused clock.
const PATIENCE: Duration = Duration::from_secs(900);

/// A request as it arrived.
#[derive(Clone, Debug)]
pub(crate) struct Seen<R> {
    pub node: i32,
    pub version: i16,
    /// Connections are numbered across the cluster, in the order that they were made.
    pub connection: u64,
    pub client_id: String,
    pub at: Instant,
    pub request: R,
}

/// What becomes of a request. Later requests on its connection wait their turn, as on a real
/// broker.
pub(crate) enum Action<R: Request> {
    Pass,
    /// Gives this reply. The request has no effect.
    Answer(R::Response),
    /// Refuses every partition or group in it. The request has no effect.
    Fail(ErrorCode),
    /// Lets it take effect, and answers as if it had been refused.
    FailAfter(ErrorCode),
    /// See [`Action::edit`].
    Edit(Edit<R::Response>),
    /// Neither it nor any later request of the connection is served. The connection stays open.
    DropRequest,
    /// It and later requests of the connection take effect, but no more replies arrive.
    DropReply,
    Close,
    CloseAfter,
    /// It takes effect this much later, even if the client has left by then.
    Delay(Duration),
    DelayReply(Duration),
    /// It takes effect when the gate is released, even if the client has left by then.
    Hold(Gate),
    HoldReply(Gate),
    /// Answers with these bytes after a correct size and correlation id.
    Raw(Bytes),
    /// Answers with exactly these bytes.
    RawFrame(Bytes),
}

type Edit<T> = Box<dyn FnOnce(&mut T) + Send>;
type Decide<R> = Box<dyn FnMut(&Seen<R>) -> Action<R> + Send>;

impl<R: Request> Action<R> {
    /// Lets the request take effect, and changes its reply.
    pub fn edit(change: impl FnOnce(&mut R::Response) + Send + 'static) -> Self {
        Self::Edit(Box::new(change))
    }
}

impl Cluster {
    /// Decides for one request of this type. Calls queue up, and come before any
    /// [`intercept`](Self::intercept).
    pub(crate) fn on_next<R: Api>(&self, action: Action<R>) {
        self.0
            .server
            .interceptors
            .with(|api: &mut ApiInterceptors<R>| api.next.push_back(action));
    }

    /// Decides for each request of this type when its turn comes. Rules are asked, newest first,
    /// until one does not pass.
    pub(crate) fn intercept<R: Api>(
        &self,
        decide: impl FnMut(&Seen<R>) -> Action<R> + Send + 'static,
    ) -> Rule {
        let removed = Arc::new(AtomicBool::new(false));
        let rule = Rule(Arc::downgrade(&removed));
        let decide: Decide<R> = Box::new(decide);
        self.0
            .server
            .interceptors
            .with(|api: &mut ApiInterceptors<R>| {
                api.rules.push((removed, Arc::new(Mutex::new(decide))))
            });
        rule
    }

    /// Every request of this type that has arrived, even those still waiting for their turn.
    pub(crate) fn seen<R: Api>(&self) -> Vec<Seen<R>> {
        self.0
            .server
            .interceptors
            .with(|api: &mut ApiInterceptors<R>| api.seen.clone())
    }

    /// Waits until `count` requests of this type have arrived since the start, and gives all that
    /// have.
    pub(crate) async fn wait_for<R: Api>(&self, count: usize) -> Vec<Seen<R>> {
        let interceptors = &self.0.server.interceptors;
        let arrived = until(&interceptors.arrival, || {
            interceptors.with(|api: &mut ApiInterceptors<R>| api.seen.len() >= count)
        });
        let in_time = runtime::timeout_at(runtime::now() + PATIENCE, arrived)
            .await
            .is_some();
        assert!(
            in_time,
            "{} of {count} of {} arrived",
            self.seen::<R>().len(),
            R::NAME
        );
        self.seen()
    }
}

/// A standing rule. It outlives this handle.
pub(crate) struct Rule(Weak<AtomicBool>);

impl Rule {
    pub fn remove(&self) {
        if let Some(removed) = self.0.upgrade() {
            removed.store(true, Ordering::Relaxed);
        }
    }
}

/// Holds requests or replies back until it is released. Then it stays open.
#[derive(Clone, Default)]
pub(crate) struct Gate(Arc<GateState>);

#[derive(Default)]
struct GateState {
    reached: AtomicBool,
    released: AtomicBool,
    changed: Notify,
}

impl Gate {
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits until something is held here.
    pub async fn reached(&self) {
        let reached = until(&self.0.changed, || self.0.reached.load(Ordering::SeqCst));
        runtime::timeout_at(runtime::now() + PATIENCE, reached)
            .await
            .expect("no request reached the gate");
    }

    pub fn release(&self) {
        self.raise(&self.0.released);
    }

    async fn pass(&self) {
        self.raise(&self.0.reached);
        until(&self.0.changed, || self.0.released.load(Ordering::SeqCst)).await;
    }

    fn raise(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::SeqCst);
        self.0.changed.notify_waiters();
    }
}

async fn until(changed: &Notify, condition: impl Fn() -> bool) {
    loop {
        let change = changed.notified();
        if condition() {
            return;
        }
        change.await;
    }
}

/// The [`ApiInterceptors`] of each type of request, by API key.
#[derive(Default)]
pub(super) struct Interceptors {
    api: Mutex<BTreeMap<i16, Box<dyn Any + Send>>>,
    arrival: Notify,
}

struct ApiInterceptors<R: Api> {
    seen: Vec<Seen<R>>,
    next: VecDeque<Action<R>>,
    rules: Vec<(Removed, Arc<Mutex<Decide<R>>>)>,
}

type Removed = Arc<AtomicBool>;

impl Interceptors {
    /// A rule that holds the cluster would keep it alive for ever.
    pub(super) fn clear(&self) {
        let api = std::mem::take(&mut *lock(&self.api));
        drop(api);
    }

    fn with<R: Api, T>(&self, change: impl FnOnce(&mut ApiInterceptors<R>) -> T) -> T {
        let blank = || {
            Box::new(ApiInterceptors::<R> {
                seen: Vec::new(),
                next: VecDeque::new(),
                rules: Vec::new(),
            }) as _
        };
        change(
            lock(&self.api)
                .entry(R::API_KEY)
                .or_insert_with(blank)
                .downcast_mut()
                .expect("one type per key"),
        )
    }

    /// Rules run with no lock held, so they may use the cluster.
    fn decide<R: Api>(&self, seen: &Seen<R>) -> Action<R> {
        let (next, rules) = self.with(|api: &mut ApiInterceptors<R>| {
            api.rules
                .retain(|(removed, _)| !removed.load(Ordering::Relaxed));
            (api.next.pop_front(), api.rules.clone())
        });
        let mut actions = rules.iter().rev().map(|(_, decide)| lock(decide)(seen));
        next.or_else(|| actions.find(|action| !matches!(action, Action::Pass)))
            .unwrap_or(Action::Pass)
    }
}

impl ReceivedRequest {
    /// Notes the request at once; the future serves it.
    pub(super) fn intercepted<R: Api>(
        self,
        request: R,
    ) -> impl Future<Output = RequestOutcome> + Send {
        let seen = Seen {
            node: self.node,
            version: self.header.version,
            connection: self.connection,
            client_id: self.header.client_id.clone().unwrap_or_default(),
            at: runtime::now(),
            request,
        };
        self.server
            .interceptors
            .with(|api: &mut ApiInterceptors<R>| api.seen.push(seen.clone()));
        self.server.interceptors.arrival.notify_waiters();
        async move {
            self.act(self.server.interceptors.decide(&seen), &seen.request)
                .await
        }
    }

    async fn act<R: Api>(&self, action: Action<R>, request: &R) -> RequestOutcome {
        tracing::trace!(
            self.node,
            self.connection,
            client = self.header.client_id,
            ?request
        );
        let mut refusal = None;
        let action = match action {
            Action::Answer(response) => return self.answer(Some(response), request).await,
            Action::DropRequest => return RequestOutcome::Silence { serves: false },
            Action::Close => return RequestOutcome::Close,
            Action::RawFrame(frame) => return RequestOutcome::Reply(frame.to_vec()),
            Action::Raw(body) => {
                let size = body.len() as i32 + 4;
                return RequestOutcome::Reply(
                    [
                        &size.to_be_bytes(),
                        &self.header.correlation_id.to_be_bytes(),
                        &body[..],
                    ]
                    .concat(),
                );
            }
            Action::Fail(code) => {
                refusal = Some(code);
                Action::Pass
            }
            Action::Delay(delay) => {
                runtime::sleep(delay).await;
                Action::Pass
            }
            Action::Hold(gate) => {
                gate.pass().await;
                Action::Pass
            }
            after_effect => after_effect,
        };
        let mut response = self.apply(request, refusal).await;
        match action {
            Action::FailAfter(code) => response = self.apply(request, Some(code)).await,
            Action::Edit(change) => {
                if let Some(response) = &mut response {
                    change(response);
                }
            }
            Action::DropReply => return RequestOutcome::Silence { serves: true },
            Action::CloseAfter => return RequestOutcome::Close,
            Action::DelayReply(delay) => runtime::sleep(delay).await,
            Action::HoldReply(gate) => gate.pass().await,
            _ => {}
        }
        tracing::trace!(
            self.node,
            self.connection,
            client = self.header.client_id,
            ?response
        );
        self.answer(response, request).await
    }
}
