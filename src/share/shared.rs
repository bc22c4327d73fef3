//! What a share consumer, its acks and its driver share.
//!
//! The state has one lock. Nothing awaits, checks a CRC, decompresses or runs users' code while it
//! holds that.

use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::{options::ShareOptions, state::ShareState};
use crate::{
    network::NetworkClient,
    runtime::{self, lock},
    trace::Tracer,
};

pub(super) struct SharedShareConsumer {
    state: Mutex<ShareState>,
    pub(super) network: NetworkClient,
    pub(super) options: Arc<ShareOptions>,
    pub(super) tracer: Option<Tracer>,
    /// The driver has something to act on.
    pub(super) wake_driver: Notify,
    /// A poll has something to return.
    pub(super) wake_poll: Notify,
    /// The driver has made a step, or has ended. `renew` and `close` wait for this.
    pub(super) stepped: Notify,
}

impl SharedShareConsumer {
    pub(super) fn new(
        state: ShareState,
        network: NetworkClient,
        options: Arc<ShareOptions>,
        tracer: Option<Tracer>,
    ) -> Arc<Self> {
        let shared = Arc::new(Self {
            state: state.into(),
            network,
            options,
            tracer,
            wake_driver: Notify::new(),
            wake_poll: Notify::new(),
            stepped: Notify::new(),
        });
        let weak = Arc::downgrade(&shared);
        shared.network.meter().add_sampler(move |_| {
            if let Some(shared) = weak.upgrade() {
                shared.with_same_time(|state| state.update_gauges());
            }
        });
        shared
    }

    /// Runs one call on the state at the present time, and wakes the driver if that leaves it work.
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut ShareState) -> T) -> T {
        let now = runtime::now();
        self.with_same_time(|state| {
            state.cx.clock.advance(now);
            call(state)
        })
    }

    /// [`with`](Self::with) for a call that need not read the clock.
    pub(super) fn with_same_time<T>(&self, call: impl FnOnce(&mut ShareState) -> T) -> T {
        let mut state = lock(&self.state);
        let result = call(&mut state);
        let needs_step = std::mem::take(&mut state.needs_step);
        let log = state.cx.take_log();
        drop(state);
        if needs_step {
            self.wake_driver.notify_one();
        }
        if !log.is_empty() {
            self.network.runtime().client().during(|| {
                for line in log {
                    line.write(Some(&self.options.group.group_id));
                }
            });
        }
        result
    }
}
