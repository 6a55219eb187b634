//! The built-in controllers: pure planners with thin drivers.
