//! The clients for programs without async. It needs the feature `blocking`.
//!
//! There are no separate types: write [`.wait()`](Blocking::wait) where an async program has
//! `.await`.
//!
//! ```
//! use std::time::Duration;
//! use ottla::admin::{Admin, NewTopic};
//! use ottla::blocking::Blocking;
//! use ottla::{Consumer, OffsetReset, Producer, Record};
//!
//! # fn main() -> ottla::Result<()> {
//! # let cluster = ottla::testing::Cluster::start(1).wait()?;
//! # let config = cluster.config();
//! let admin = Admin::builder(&config).connect().wait()?;
//! admin.create_topics([NewTopic::new("orders")]).wait()?.all()?;
//!
//! let producer = Producer::builder(&config).connect().wait()?;
//! producer.send("orders", Record::new("paid")).wait()?;
//! producer.close().wait()?;
//!
//! let builder = Consumer::builder(&config).group("billing").offset_reset(OffsetReset::Earliest);
//! let mut consumer = builder.connect().wait()?;
//! consumer.subscribe(["orders"])?;
//! assert_eq!(consumer.poll(Duration::from_secs(30)).wait()?.len(), 1);
//! consumer.commit_sync().wait()?;
//! consumer.close().wait()
//! # }
//! ```
//!
//! The call itself runs on the caller's thread. The tasks of the clients that are made this way run
//! on a few threads that the process shares, so batches and heartbeats go out while the caller
//! works. Those threads start at the first call, and do not keep the process alive.

mod listener;

use std::{
    sync::{Mutex, OnceLock},
    thread,
};

use tokio::runtime::{Builder, Handle, Runtime};

pub use self::listener::BlockingListener;
use crate::{
    admin::Outcomes,
    error::{Error, ErrorKind, Result},
    runtime::lock,
};

/// Adds [`wait`](Self::wait) to the futures of this crate, and to `async` blocks that use them.
pub trait Blocking: Future<Output: BlockingOutput> + Sized {
    /// Blocks the thread until the call ends.
    ///
    /// A call that gives a `Result` gives that same `Result`. One that gives
    /// [`Outcomes`], an `Option` or nothing gives it inside an `Ok`.
    ///
    /// # Errors
    /// Those of the call. On a thread of a tokio runtime, those of `spawn_blocking` included, it is
    /// `InvalidUse`, and the future is dropped as if it were cancelled.
    #[doc(alias("block_on", "sync"))]
    fn wait(self) -> Result<<Self::Output as BlockingOutput>::Value>;
}

impl<F: Future<Output: BlockingOutput>> Blocking for F {
    fn wait(self) -> Result<<F::Output as BlockingOutput>::Value> {
        check_thread()?;
        shared_runtime()?.block_on(self).into_result()
    }
}

/// What the calls of this crate give. Wrap any other future as in `async { Ok(future.await) }`.
pub trait BlockingOutput: sealed::Sealed {
    /// What [`wait`](Blocking::wait) gives if it succeeds.
    type Value;

    #[doc(hidden)]
    fn into_result(self) -> Result<Self::Value>;
}

mod sealed {
    pub trait Sealed {}
}

impl<T> sealed::Sealed for Result<T> {}

impl<T> BlockingOutput for Result<T> {
    type Value = T;

    fn into_result(self) -> Result<T> {
        self
    }
}

macro_rules! infallible {
    ($([$($parameter:ident),*] $output:ty),*) => {$(
        impl<$($parameter),*> sealed::Sealed for $output {}

        impl<$($parameter),*> BlockingOutput for $output {
            type Value = Self;

            fn into_result(self) -> Result<Self> {
                Ok(self)
            }
        }
    )*};
}

infallible!([K, V] Outcomes<K, V>, [T] Option<T>, [] ());

/// tokio would panic in both cases. It does not tell an async thread from one of `spawn_blocking`.
fn check_thread() -> Result<()> {
    match Handle::try_current() {
        Err(absence) if absence.is_missing_context() => Ok(()),
        Err(_) => Err(Error::new(
            ErrorKind::InvalidUse,
            "wait() was called on a thread that is ending",
        )),
        Ok(_) => Err(Error::new(
            ErrorKind::InvalidUse,
            "wait() was called inside a tokio runtime, whose tasks it could block",
        )
        .advice("Use .await there, or Handle::block_on inside spawn_blocking")),
    }
}

/// It is never shut down, so a client that is dropped ends as it does in an async program.
fn shared_runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let _starting = lock(&STARTING);
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let runtime = Builder::new_multi_thread()
        .worker_threads(cores.clamp(2, 4))
        .thread_name("ottla")
        .enable_all()
        .build()
        .map_err(|cause| {
            let message = format_args!("cannot start the clients' threads: {cause}");
            Error::new(ErrorKind::Unsupported, message)
        })?;
    Ok(RUNTIME.get_or_init(|| runtime))
}
