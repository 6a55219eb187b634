//! Where a walk is in a tree. It lives on the stack and is spelled out only when something is reported.

use std::fmt;

/// Upstream reports no more unknown or duplicate fields than this.
const MAX_REPORTS: usize = 100;

/// Adds a path to `reports` unless it is there already, or they are full.
pub(crate) fn note_once(reports: &mut Vec<String>, path: impl FnOnce() -> String) {
    if reports.len() < MAX_REPORTS {
        let path = path();
        if !reports.contains(&path) {
            reports.push(path);
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Path<'a> {
    Root,
    /// A declared member, with the name of the struct that has it.
    Field(&'a Path<'a>, &'a str, &'a str),
    Key(&'a Path<'a>, &'a str),
    Index(&'a Path<'a>, usize),
}

impl Path<'_> {
    /// Adds this path to `reports`, once.
    pub(crate) fn report(&self, reports: &mut Vec<String>) {
        note_once(reports, || self.to_string());
    }

    /// Whether this path is spelled `text`. It compares from the end, and so mostly stops at once.
    pub(crate) fn is(&self, text: &str) -> bool {
        let rest = self.ancestors().try_fold(text, |text, step| match step {
            Path::Root => Some(text),
            Path::Field(Path::Root, _, name) | Path::Key(Path::Root, name) => text.strip_suffix(name),
            Path::Field(_, _, name) | Path::Key(_, name) => text.strip_suffix(name)?.strip_suffix('.'),
            Path::Index(_, index) => {
                let (rest, digits) = text.strip_suffix(']')?.rsplit_once('[')?;
                (digits.parse() == Ok(*index)).then_some(rest)
            }
        });
        rest == Some("")
    }

    /// The place as Go's decoder names it: the innermost struct, then the declared members that lead here.
    pub(crate) fn go_place(&self) -> String {
        let fields = self.ancestors().filter_map(|path| match path {
            Path::Field(_, owner, name) => Some((*owner, *name)),
            _ => None,
        });
        let (owners, mut names): (Vec<_>, Vec<_>) = fields.unzip();
        names.reverse();
        owners.first().map_or_else(|| "value".to_owned(), |owner| format!("struct field {owner}.{}", names.join(".")))
    }

    fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |path| match path {
            Path::Root => None,
            Path::Field(parent, ..) | Path::Key(parent, _) | Path::Index(parent, _) => Some(*parent),
        })
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps: Vec<_> = self.ancestors().collect();
        steps.into_iter().rev().try_for_each(|step| match step {
            Path::Root => Ok(()),
            Path::Field(Path::Root, _, name) | Path::Key(Path::Root, name) => f.write_str(name),
            Path::Field(_, _, name) | Path::Key(_, name) => write!(f, ".{name}"),
            Path::Index(_, index) => write!(f, "[{index}]"),
        })
    }
}
