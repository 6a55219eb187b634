//! Requests for tokens, the review APIs, and the guard on granting roles.

pub mod escalation;
pub mod reviews;
pub mod token_request;
