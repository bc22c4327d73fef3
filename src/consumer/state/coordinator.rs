//! Which broker coordinates the group.

use super::context::{Action, Context, Retry};
use crate::error::{Error, ErrorCode, Result};

#[derive(Default)]
pub(super) struct Coordinator {
    node: Option<i32>,
    searching: bool,
    retry: Retry,
}

impl Coordinator {
    /// If it is not known, this starts the search.
    pub(super) fn node(&mut self, cx: &mut Context) -> Option<i32> {
        if self.node.is_none() && !self.searching && self.retry.is_due(cx) {
            self.searching = true;
            cx.act(Action::FindCoordinator);
        }
        self.node
    }

    /// Why the search that is under way has not succeeded yet.
    pub(super) fn search_failure(&self) -> Option<&Error> {
        self.retry.cause()
    }

    pub(super) fn is_known(&self) -> bool {
        self.node.is_some()
    }

    pub(super) fn found(&mut self, cx: &mut Context, outcome: Result<i32>) {
        self.searching = false;
        match outcome {
            Ok(node) => {
                *self = Self {
                    node: Some(node),
                    ..Self::default()
                }
            }
            Err(error) => {
                self.retry.fail(cx, &error);
                cx.failed(error);
            }
        }
    }

    /// Forgets `node` unless it answered, and as the coordinator.
    pub(super) fn note_failure(&mut self, cx: &mut Context, node: i32, failure: &Error) {
        if self.node == Some(node)
            && failure
                .code()
                .is_none_or(ErrorCode::means_coordinator_moved)
        {
            self.node = None;
            cx.needs_step = true;
        }
    }
}
