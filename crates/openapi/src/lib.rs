//! OpenAPI documents for the served API.
