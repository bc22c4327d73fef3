//! The application's hold on acquired records, and the outcome of letting go of them.

use std::{
    fmt, mem,
    ops::Range,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::FutureExt;

use super::{
    ledger::{AckReceipt, AcknowledgeType},
    locks::Acquisition,
    shared::SharedShareConsumer,
    state::ShareState,
};
use crate::error::{Error, ErrorKind, Result};

/// Records of one acquisition that the application has. Dropping it releases them.
pub(super) struct ShareClaim {
    /// One `Arc` for both, so that the ack of a record costs one count.
    source: Arc<(Arc<SharedShareConsumer>, Arc<Acquisition>)>,
    /// Empty once it is settled.
    offsets: Range<i64>,
}

/// The lock on a record of a share group, or on all records of a poll. Any task may settle it, in
/// any order.
///
/// Settling takes effect at once, and is sent in the background. Await the [`AckOutcome`] to learn
/// whether the broker took it. Dropping an ack releases its records.
///
/// ```no_run
/// use std::time::Duration;
/// use ottla::ShareConsumer;
/// # async fn send_mail(_: &ottla::OwnedRecord) -> std::io::Result<()> { Ok(()) }
///
/// # async fn example(config: ottla::Config) -> ottla::Result<()> {
/// let mut consumer = ShareConsumer::builder(&config).group("mailers").manual_acks().connect().await?;
/// consumer.subscribe(["mail"])?;
/// for (record, ack) in consumer.poll(Duration::from_secs(30)).await?.with_acks()? {
///     tokio::spawn(async move {
///         let outcome = match send_mail(&record).await {
///             Ok(()) => ack.accept(),
///             Err(_) if ack.delivery_count() < 3 => ack.release(),
///             Err(_) => ack.reject(),
///         };
///         if let Err(error) = outcome.await {
///             eprintln!("the record may be delivered again: {error}");
///         }
///     });
/// }
/// # Ok(())
/// # }
/// ```
#[must_use = "dropping an ack releases its record"]
#[doc(alias("acknowledge", "AcknowledgeType"))]
pub struct ShareAck {
    /// The first stands apart, so that the ack of one record allocates nothing.
    first: Option<ShareClaim>,
    others: Vec<ShareClaim>,
    delivery_count: u32,
}

/// An acknowledgement under way. Await it for the result; dropping it cancels nothing.
///
/// `Ok` means that the broker has confirmed it within the lock's time. After an accept or a reject,
/// no member acquires the record again.
///
/// An error has the kind `NotAssigned` if the lock is lost, or `Closed` if the consumer had closed
/// and released the record. The record may be delivered again, or may have been already. If
/// [`may_have_been_written`](Error::may_have_been_written), the broker may yet have stored the ack.
#[doc(alias = "AcknowledgementCommitCallback")]
pub struct AckOutcome {
    first: Option<AckReceipt>,
    others: Vec<AckReceipt>,
    failure: Option<Error>,
}

impl ShareClaim {
    pub(super) fn new(
        shared: &Arc<SharedShareConsumer>,
        acquisition: &Arc<Acquisition>,
        offsets: Range<i64>,
    ) -> Self {
        Self {
            source: Arc::new((shared.clone(), acquisition.clone())),
            offsets,
        }
    }

    pub(super) fn split_first(&mut self) -> Self {
        let first = self.offsets.start;
        self.offsets.start += 1;
        Self {
            source: self.source.clone(),
            offsets: first..first + 1,
        }
    }

    pub(super) fn settle(
        &mut self,
        state: &mut ShareState,
        kind: AcknowledgeType,
        take_receipt: impl FnMut(&AckReceipt),
    ) -> Result<()> {
        let offsets = mem::take(&mut self.offsets);
        state.settle(&self.source.1, &offsets, kind, take_receipt)
    }

    fn shared(&self) -> &SharedShareConsumer {
        &self.source.0
    }

    fn with<T>(
        &self,
        call: impl FnOnce(&mut ShareState, &Arc<Acquisition>, &Range<i64>) -> T,
    ) -> T {
        let (shared, acquisition) = &*self.source;
        shared.with(|state| call(state, acquisition, &self.offsets))
    }
}

impl Drop for ShareClaim {
    fn drop(&mut self) {
        if !self.offsets.is_empty() {
            let (shared, acquisition) = &*self.source;
            let kind = AcknowledgeType::Release;
            _ = shared.with_same_time(|it| it.settle(acquisition, &self.offsets, kind, |_| {}));
        }
    }
}

impl ShareAck {
    pub(super) fn of(claims: impl IntoIterator<Item = ShareClaim>, delivery_count: u32) -> Self {
        let mut claims = claims.into_iter();
        Self {
            first: claims.next(),
            others: claims.collect(),
            delivery_count,
        }
    }

    /// The work is finished, and the record is not to be delivered again.
    pub fn accept(self) -> AckOutcome {
        self.settle(AcknowledgeType::Accept)
    }

    /// Hands the record back for another delivery, to any member. One that has reached the group's
    /// delivery limit is not delivered again.
    pub fn release(self) -> AckOutcome {
        self.settle(AcknowledgeType::Release)
    }

    /// The record can never be handled, and is not to be delivered again.
    pub fn reject(self) -> AckOutcome {
        self.settle(AcknowledgeType::Reject)
    }

    /// Starts the lock's time afresh, and waits until the broker has confirmed that. The consumer
    /// does so by itself for the time given to [`renew_for`](crate::ShareConsumerBuilder::renew_for).
    ///
    /// # Errors
    ///
    /// Those of an [`AckOutcome`], and `Unsupported` before Kafka 4.2.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the renewal is sent even if the future is dropped.
    pub async fn renew(&self) -> Result<()> {
        for claim in self.claims() {
            claim.with(ShareState::request_renewal)?;
        }
        for claim in self.claims() {
            loop {
                let stepped = pin!(claim.shared().stepped.notified());
                if claim.with(ShareState::is_renewed)? {
                    break;
                }
                stepped.await;
            }
        }
        Ok(())
    }

    /// How often the record has been delivered, this time included. For the ack of a whole poll it
    /// is the highest count.
    #[doc(alias = "deliveryCount")]
    pub fn delivery_count(&self) -> u32 {
        self.delivery_count
    }

    /// Whether the lock is known to be gone, so that another member may have the record. `false` is
    /// no promise: only the outcome of an ack is.
    pub fn is_lost(&self) -> bool {
        self.claims()
            .any(|claim| claim.with(ShareState::terms).is_err())
    }

    fn claims(&self) -> impl Iterator<Item = &ShareClaim> {
        self.first.iter().chain(&self.others)
    }

    fn settle(mut self, kind: AcknowledgeType) -> AckOutcome {
        let mut outcome = AckOutcome::new();
        for claim in self.first.iter_mut().chain(&mut self.others) {
            let offsets = mem::take(&mut claim.offsets);
            let (shared, acquisition) = &*claim.source;
            let settled = shared.with_same_time(|state| {
                state.settle(acquisition, &offsets, kind, |it| outcome.add(it))
            });
            if let Err(error) = settled {
                outcome.failure.get_or_insert(error);
            }
        }
        outcome
    }
}

impl AckOutcome {
    pub(super) fn new() -> Self {
        Self {
            first: None,
            others: Vec::new(),
            failure: None,
        }
    }

    pub(super) fn add(&mut self, receipt: &AckReceipt) {
        self.others.extend(self.first.replace(receipt.clone()));
    }
}

impl Future for AckOutcome {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while let Some(receipt) = &mut self.first {
            let result = ready!(receipt.poll_unpin(cx)).unwrap_or_else(|_| {
                let cause = "the consumer ended before the broker answered";
                Err(Error::new(ErrorKind::Closed, cause).maybe_written(true))
            });
            self.first = self.others.pop();
            if let Err(error) = result {
                self.failure.get_or_insert(error);
            }
        }
        Poll::Ready(self.failure.clone().map_or(Ok(()), Err))
    }
}

impl fmt::Debug for ShareAck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShareAck")
            .field("delivery_count", &self.delivery_count)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for AckOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AckOutcome").finish_non_exhaustive()
    }
}
