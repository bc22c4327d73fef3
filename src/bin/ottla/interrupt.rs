//! Ctrl-C and SIGTERM. The first asks the command to finish; the second ends the process.

use std::{io, process, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use tokio::sync::SetOnce;

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// How long a signal waits for output that its reader does not take.
const GRACE: Duration = Duration::from_secs(10);

pub struct Interrupt(Arc<SetOnce<()>>);

impl Interrupt {
    pub fn listen() -> io::Result<Self> {
        let (mut signals, asked) = (signals()?, Arc::new(SetOnce::new()));
        let interrupt = Self(asked.clone());
        tokio::spawn(async move {
            signals.next().await;
            let _ = asked.set(());
            signals.next().await;
            process::exit(130);
        });
        Ok(interrupt)
    }

    /// Runs `work` until it ends or a signal has come.
    pub async fn cancels<T>(&self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        tokio::select! {
            biased;
            _ = self.0.wait() => Err(Interrupted),
            done = work => Ok(done),
        }
    }

    /// Runs `work` to its end, unless it is still stuck some time after a signal.
    pub async fn spares<T>(&self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        let out_of_patience = async {
            self.0.wait().await;
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = out_of_patience => Err(Interrupted),
        }
    }
}

/// For a command to which a signal is the usual end.
pub fn as_success(outcome: crate::Result) -> crate::Result {
    outcome.or_else(|error| {
        if error.is::<Interrupted>() {
            Ok(())
        } else {
            Err(error)
        }
    })
}

#[cfg(unix)]
fn signals() -> io::Result<impl Stream<Item = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let listen = |kind| {
        signal(kind).map(|mut signal| stream::poll_fn(move |context| signal.poll_recv(context)))
    };
    Ok(stream::select(
        listen(SignalKind::interrupt())?,
        listen(SignalKind::terminate())?,
    ))
}

#[cfg(windows)]
fn signals() -> io::Result<impl Stream<Item = ()>> {
    tokio::signal::windows::ctrl_c()
        .map(|mut signal| stream::poll_fn(move |context| signal.poll_recv(context)))
}
