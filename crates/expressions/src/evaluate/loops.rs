//! Comprehensions. The charges are those of the steps that upstream expands each macro into.

use super::{Evaluator, Outcome, shallow};
use crate::tree::{Fold, LIST_COST, Loop};
use crate::value::MapBuilder;
use crate::{Error, Value, work};

/// What a comprehension has gathered so far.
#[derive(Default)]
struct Gathered<'a> {
    /// How often the body was false (for `all`) or true (for the others).
    hits: usize,
    /// The first error, which a later item may yet make irrelevant.
    error: Option<Error>,
    items: Vec<Value<'a>>,
    entries: MapBuilder<'a>,
}

impl<'a> Evaluator<'a, '_> {
    pub(super) fn comprehension(&mut self, comprehension: &'a Loop) -> Outcome<'a> {
        let gathered = match &self.evaluate(&comprehension.range)? {
            Value::List(list) => {
                let mut pairs =
                    (0..).map(Value::Int).zip(list.iter()).map(|(index, item)| match comprehension.two_variables {
                        true => Ok((index, item?)),
                        false => Ok((item?, Value::Null)),
                    });
                self.gather(comprehension, &mut pairs)?
            }
            Value::Map(map) => self.gather(comprehension, &mut map.iter())?,
            other => return Err(Error::new(format!("got '{}', expected iterable type", other.type_name()))),
        };
        self.finish(comprehension.fold, gathered)
    }

    fn finish(&mut self, fold: Fold, gathered: Gathered<'a>) -> Outcome<'a> {
        self.charge(if fold == Fold::ExistsOne { 2 } else { 1 })?;
        match (fold, gathered.error) {
            (Fold::All | Fold::Exists, _) if gathered.hits > 0 => Ok(Value::Bool(fold == Fold::Exists)),
            (_, Some(error)) => Err(error),
            (Fold::All | Fold::Exists, None) => Ok(Value::Bool(fold == Fold::All)),
            (Fold::ExistsOne, None) => Ok(Value::Bool(gathered.hits == 1)),
            (Fold::List, None) => shallow(gathered.items.into()),
            (Fold::Map | Fold::Entries, None) => shallow(gathered.entries.finish(None)),
        }
    }

    fn gather(
        &mut self,
        comprehension: &'a Loop,
        pairs: &mut dyn Iterator<Item = Result<(Value<'a>, Value<'a>), Error>>,
    ) -> Result<Gathered<'a>, Error> {
        let mut gathered = Gathered::default();
        let stops_early = matches!(comprehension.fold, Fold::All | Fold::Exists);
        let outer = self.locals.len();
        for pair in pairs {
            self.count_work()?;
            if stops_early {
                self.charge(if comprehension.fold == Fold::All { 2 } else { 3 })?;
                if gathered.hits > 0 {
                    break;
                }
            }
            let step = pair.and_then(|(first, second)| {
                self.locals.push(first);
                self.locals.extend(comprehension.two_variables.then_some(second));
                self.step(comprehension, outer, &mut gathered)
            });
            self.locals.truncate(outer);
            match step {
                Ok(()) => {}
                Err(error) if error.is_fatal() || !stops_early => return Err(error),
                Err(error) => {
                    work::spend(work::STORE)?;
                    gathered.error.get_or_insert(error);
                }
            }
        }
        Ok(gathered)
    }

    /// `slot` is the local that holds the first variable.
    fn step(&mut self, comprehension: &'a Loop, slot: usize, gathered: &mut Gathered<'a>) -> Result<(), Error> {
        let Loop { fold, filter, body, .. } = comprehension;
        if let Some(filter) = filter
            && !self.test(filter)?
        {
            return Ok(());
        }
        let value = self.evaluate(body);
        self.add(*fold, value, slot, gathered)
    }

    fn add(&mut self, fold: Fold, value: Outcome<'a>, slot: usize, gathered: &mut Gathered<'a>) -> Result<(), Error> {
        let truth = |value: Outcome<'a>| value?.as_bool().ok_or_else(Error::no_overload);
        match fold {
            Fold::All | Fold::Exists => {
                self.charge(1)?;
                gathered.hits += usize::from(truth(value)? == (fold == Fold::Exists));
            }
            Fold::ExistsOne => {
                let hit = truth(value)?;
                self.charge(2 * u64::from(hit))?;
                gathered.hits += usize::from(hit);
            }
            Fold::List => {
                self.charge(LIST_COST + 2)?;
                gathered.items.push(value?);
            }
            Fold::Map => {
                self.charge(3)?;
                gathered.entries.insert(self.locals[slot].clone(), value?)?;
            }
            Fold::Entries => {
                self.charge(2)?;
                for entry in value?.as_map().ok_or_else(Error::no_overload)?.iter() {
                    let (key, value) = entry?;
                    if !gathered.entries.insert(key.clone(), value)? {
                        return Err(Error::new(format!("insert failed: key {} already exists", key.describe())));
                    }
                }
            }
        }
        Ok(())
    }
}
