//! The admin client, lag and the offsets topic.

mod topics;
