//! Keeps a credential that expires, for all connections of a client: a token, a ticket, or AWS's
//! keys.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::SaslError;
use crate::{
    log,
    runtime::{self, Runtime},
    security::Problem,
    types::FOR_EVER,
};

/// Sessions are renewed from 85% of their lifetime on, so a credential that ends its session is by
/// then replaced.
pub(super) const SHARE_OF_LIFETIME_USED: f64 = 0.8;

/// After a renewal has failed, logins do not wait for the source again for up to this long.
const LONGEST_REST: Duration = Duration::from_secs(30);

pub(super) struct CredentialCache<T> {
    /// Held during a fetch, so that connections share one.
    entry: Mutex<Option<CachedCredential<T>>>,
    /// The error for a source that does not answer.
    late: fn(&str) -> SaslError,
}

struct CachedCredential<T> {
    value: T,
    fetched_at: Instant,
    fetched_at_wall_ms: i64,
    lifetime: Duration,
    /// The age at which to ask the source again.
    renewal_age: Duration,
}

impl<T> CachedCredential<T> {
    /// By both clocks, since the steady one stops while a laptop sleeps.
    fn age(&self, runtime: &Runtime) -> Duration {
        let by_wall_ms = runtime.wall_clock_ms() - self.fetched_at_wall_ms;
        let by_wall = Duration::from_millis(by_wall_ms.try_into().unwrap_or(0));
        by_wall.max(runtime::now() - self.fetched_at)
    }

    fn time_left(&self, runtime: &Runtime) -> Duration {
        self.lifetime.saturating_sub(self.age(runtime))
    }
}

/// A credential for one login.
pub(super) struct Lent<T> {
    pub(super) value: T,
    pub(super) was_cached: bool,
}

impl<T: Clone> CredentialCache<T> {
    pub(super) fn new(late: fn(&str) -> SaslError) -> Self {
        Self {
            entry: Mutex::new(None),
            late,
        }
    }

    /// `fetch` gives a fresh credential and its lifetime. It runs only if the cached one is stale,
    /// and that still serves while the source is down.
    pub(super) async fn get(
        &self,
        runtime: &Runtime,
        mut deadline: Instant,
        fetch: impl Future<Output = Result<(T, Duration), SaslError>>,
    ) -> Result<Lent<T>, SaslError> {
        let mut entry = self.entry.lock().await;
        if let Some(cached) = &*entry
            && !cached.time_left(runtime).is_zero()
        {
            if cached.age(runtime) < cached.renewal_age {
                return Ok(Lent {
                    value: cached.value.clone(),
                    was_cached: true,
                });
            }
            deadline = deadline.min(runtime::now() + cached.time_left(runtime) / 2);
        }
        let late = || Err((self.late)("no answer came in time"));
        let fetched = runtime::timeout_at(deadline, fetch)
            .await
            .unwrap_or_else(late);
        match (fetched, &mut *entry) {
            (Ok((value, lifetime)), _) => {
                let lifetime = lifetime.min(FOR_EVER);
                *entry = Some(CachedCredential {
                    value: value.clone(),
                    fetched_at: runtime::now(),
                    fetched_at_wall_ms: runtime.wall_clock_ms(),
                    lifetime,
                    renewal_age: lifetime.mul_f64(SHARE_OF_LIFETIME_USED),
                });
                Ok(Lent {
                    value,
                    was_cached: false,
                })
            }
            (Err(cause), Some(cached)) if !cached.time_left(runtime).is_zero() => {
                let left = cached.time_left(runtime);
                cached.renewal_age = cached.age(runtime) + LONGEST_REST.min(left / 2);
                log::warn!(%cause, ?left, "cannot renew the SASL credentials, so the old ones serve until they expire");
                Ok(Lent {
                    value: cached.value.clone(),
                    was_cached: true,
                })
            }
            (Err(cause), _) => Err(cause),
        }
    }

    /// Takes the outcome of a login. A cached credential may have been revoked, so only the
    /// rejection of a fresh one is final.
    pub(super) async fn settle<U>(
        &self,
        was_cached: bool,
        outcome: Result<U, SaslError>,
    ) -> Result<U, SaslError> {
        match outcome {
            Err(mut error) if error.is_rejection() => {
                self.forget().await;
                if was_cached {
                    error.0.problem = Problem::NoCredentials;
                }
                Err(error)
            }
            other => other,
        }
    }

    pub(super) async fn forget(&self) {
        *self.entry.lock().await = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_source_that_hangs_holds_up_one_login_and_not_past_the_expiry() {
        let runtime = Runtime::system().unwrap();
        let cache = CredentialCache::new(|cause| SaslError::unavailable(cause));
        let deadline = || runtime::deadline_after(Duration::from_secs(10));
        let first = async { Ok(("old", Duration::from_secs(100))) };
        cache.get(&runtime, deadline(), first).await.unwrap();
        runtime::sleep(Duration::from_secs(92)).await;
        for seconds in [4, 0, 0] {
            let start = runtime::now();
            let lent = cache
                .get(&runtime, deadline(), std::future::pending())
                .await;
            assert_eq!(
                (lent.unwrap().value, (runtime::now() - start).as_secs()),
                ("old", seconds)
            );
        }
    }
}
