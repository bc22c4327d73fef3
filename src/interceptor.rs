//! The way in which every client calls an interceptor or a trace propagator.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{
    error::Error,
    log::{self, ClientName},
    metrics::{Meter, Metric},
};

#[derive(Clone)]
pub(crate) struct PanicCatcher {
    pub(crate) meter: Meter,
    pub(crate) client: ClientName,
}

impl PanicCatcher {
    /// Returns whether `call` has ended without a panic.
    pub(crate) fn call(&self, callback: &str, call: impl FnOnce()) -> bool {
        let Err(panic) = catch_unwind(AssertUnwindSafe(call)) else {
            return true;
        };
        self.meter.add(Metric::InterceptorPanics, 1);
        let error = Error::from_panic(callback, &*panic);
        self.client
            .during(|| log::error!(%error, "going on after a panic"));
        false
    }
}
