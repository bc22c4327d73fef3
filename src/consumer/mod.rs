//! The consumer.

mod assignor;

pub use self::assignor::*;
