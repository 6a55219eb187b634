//! Quantities, selectors, names, field paths, Status errors and feature gates.
