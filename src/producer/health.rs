//! A producer's liveness and readiness.

use super::shared::{ProducerShared, closed};
use crate::{health::ClientHealth, runtime};

impl ProducerShared {
    pub(super) fn health(&self) -> ClientHealth {
        let mut problems = Vec::from_iter(self.network.unreachable());
        let state = self.state();
        if let Some(end) = &state.ended {
            return ClientHealth::dead(end.clone().err().unwrap_or_else(closed));
        }
        if let Some(manager) = &state.transactions {
            if let Err(fatal) = manager.check_alive() {
                return ClientHealth::dead(fatal);
            }
            problems.extend(manager.stall());
        }
        problems.extend(state.stalls.causes(runtime::now()));
        if state.close_by.is_some() {
            problems.push(closed());
        }
        ClientHealth::live(problems)
    }
}
