//! Subscriptions and assignments, as members of a classic group exchange them.
