//! Turns a profile into classic BPF: a test of the architecture, a binary search by call number, then the arguments.
//!
//! `seccompiler` does not serve, as its filters have one ABI and one action besides the default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::abi::Abi;
use super::profile::{Action, Comparison, Operator, Profile, Rule};
use crate::error::{Result, fail};

/// The kernel's `struct sock_filter`: the operation, how far to jump if true and if false, and the operand.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instruction(pub u16, pub u8, pub u8, pub u32);

pub const LOAD: u16 = 0x20;
pub const AND: u16 = 0x54;
pub const JUMP: u16 = 0x05;
pub const IF_EQUAL: u16 = 0x15;
pub const IF_GREATER: u16 = 0x25;
pub const IF_AT_LEAST: u16 = 0x35;
pub const RETURN: u16 = 0x06;

/// Offsets in the kernel's `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const MAX_ARGUMENTS: u8 = 6;
const MAX_INSTRUCTIONS: usize = 4096;
/// Numbers from here on belong to one ABI, and say nothing of a call's age.
const FIRST_PRIVATE: u32 = 512;

type Code = Vec<Instruction>;

/// An outcome for a call, if all the comparisons hold.
struct Case {
    action: Action,
    verdict: u32,
    comparisons: Vec<Comparison>,
}

/// `abis` are the machine's, the native one first. A call through one that the profile does not list is fatal.
pub fn compile(profile: &Profile, abis: &[Abi]) -> Result<Code> {
    if let Some(comparison) = profile.syscalls.iter().flat_map(|rule| &rule.args).find(|c| c.index >= MAX_ARGUMENTS) {
        fail!("there is no argument with the index {}", comparison.index);
    }
    // For each architecture, the code for the numbers from each key up to the next.
    let mut tables = BTreeMap::<u32, BTreeMap<u32, Code>>::new();
    for (position, abi) in abis.iter().enumerate() {
        let table = tables.entry(abi.audit_arch()).or_default();
        if position == 0 || profile.architectures.iter().any(|name| name == abi.name()) {
            fill(table, profile, *abi);
        } else {
            table.insert(abi.base(), vec![finish(libc::SECCOMP_RET_KILL_PROCESS)]);
        }
    }
    let mut program = vec![load(ARCHITECTURE)];
    for (architecture, mut table) in tables {
        // A tracer skips a call by giving it this number, which must not count as x32's.
        table.insert(u32::MAX, vec![finish(profile.default_action.verdict(profile.default_errno_ret))]);
        let mut ranges = Vec::from_iter(table);
        ranges.dedup_by(|later, earlier| later.1 == earlier.1);
        let code = search(&ranges);
        program.extend([Instruction(IF_EQUAL, 1, 0, architecture), jump(code.len() + 1), load(NUMBER)]);
        program.extend(code);
    }
    program.push(finish(libc::SECCOMP_RET_KILL_PROCESS));
    if program.len() > MAX_INSTRUCTIONS {
        fail!("it takes {} instructions, and the kernel allows {MAX_INSTRUCTIONS}", program.len());
    }
    Ok(program)
}

fn fill(table: &mut BTreeMap<u32, Code>, profile: &Profile, abi: Abi) {
    let default = profile.default_action.verdict(profile.default_errno_ret);
    let calls = cases_by_number(profile, abi);
    // As under runc, a call newer than any that the profile names looks unimplemented, so that programs fall back.
    let newest = calls.range(..abi.base() + FIRST_PRIVATE).next_back().map(|(number, _)| *number);
    let newest = newest.filter(|_| profile.default_action <= Action::Errno);
    let unnamed = |number: u32| match newest {
        Some(newest) if number > newest => Action::Errno.verdict(Some(libc::ENOSYS as u16)),
        _ => default,
    };
    table.insert(abi.base(), vec![finish(default)]);
    for (number, cases) in calls {
        table.insert(number, decide(cases, default, abi));
        table.insert(number + 1, vec![finish(unnamed(number + 1))]);
    }
}

/// Names that an ABI lacks are passed over, since one profile serves every kernel and processor.
fn cases_by_number(profile: &Profile, abi: Abi) -> BTreeMap<u32, Vec<Case>> {
    let mut calls = BTreeMap::<u32, Vec<Case>>::new();
    for rule in &profile.syscalls {
        let (action, verdict) = (rule.action, rule.action.verdict(rule.errno_ret));
        let case = |comparisons| Case { action, verdict, comparisons };
        let alternatives = alternatives(rule);
        for name in &rule.names {
            if let Some(number) = abi.number(name) {
                calls.entry(number).or_default().extend(alternatives.iter().cloned().map(case));
            }
            // There the arguments are out of sight, so a rule about them can only forbid.
            if (rule.args.is_empty() || action < profile.default_action)
                && let Some((multiplexer, selector)) = abi.multiplexed(name)
            {
                let selected =
                    Comparison { index: 0, value: 0xffff, value_two: selector.into(), op: Operator::MaskedEqual };
                calls.entry(multiplexer).or_default().push(case(vec![selected]));
            }
        }
    }
    calls
}

/// All of a rule's comparisons must hold, unless two test one argument: then, as under runc, any one will do.
fn alternatives(rule: &Rule) -> Vec<Vec<Comparison>> {
    let repeats = |(position, this): (usize, &Comparison)| rule.args[..position].iter().any(|c| c.index == this.index);
    match rule.args.iter().enumerate().any(repeats) {
        true => rule.args.iter().map(|comparison| vec![*comparison]).collect(),
        false => vec![rule.args.clone()],
    }
}

/// The strictest case that holds decides. One that only restates the default is no case.
fn decide(mut cases: Vec<Case>, default: u32, abi: Abi) -> Code {
    cases.retain(|case| case.verdict != default || !case.comparisons.is_empty());
    cases.sort_by_key(|case| (case.action, !case.comparisons.is_empty()));
    let mut code = Vec::new();
    for case in cases {
        let mut rest = vec![finish(case.verdict)];
        for comparison in case.comparisons.iter().rev() {
            rest = [compare(comparison, rest.len() as u8, abi), rest].concat();
        }
        code.extend(rest);
        if case.comparisons.is_empty() {
            return code;
        }
    }
    code.push(finish(default));
    code
}

/// Goes on if the comparison holds, and otherwise skips `skip` instructions. BPF compares 32 bits at a time.
fn compare(comparison: &Comparison, skip: u8, abi: Abi) -> Code {
    let Comparison { index, value, value_two, op } = *comparison;
    let offset = ARGUMENTS + 8 * u32::from(index);
    let (high, low) = ((value >> 32) as u32, value as u32);
    let (test, negated) = match op {
        Operator::Equal | Operator::MaskedEqual => (IF_EQUAL, false),
        Operator::NotEqual => (IF_EQUAL, true),
        Operator::Greater => (IF_GREATER, false),
        Operator::AtMost => (IF_GREATER, true),
        Operator::AtLeast => (IF_AT_LEAST, false),
        Operator::Less => (IF_AT_LEAST, true),
    };
    // Where each outcome of the test leads, from the end of this code.
    let (yes, no) = if negated { (skip, 0) } else { (0, skip) };
    let (upper_half, lower_half) = match op {
        Operator::MaskedEqual => (
            vec![Instruction(AND, 0, 0, high), Instruction(IF_EQUAL, 0, no + 3, (value_two >> 32) as u32)],
            vec![Instruction(AND, 0, 0, low), Instruction(IF_EQUAL, yes, no, value_two as u32)],
        ),
        Operator::Equal | Operator::NotEqual => {
            (vec![Instruction(IF_EQUAL, 0, no + 2, high)], vec![Instruction(test, yes, no, low)])
        }
        _ => (
            vec![Instruction(IF_GREATER, yes + 3, 0, high), Instruction(IF_EQUAL, 0, no + 2, high)],
            vec![Instruction(test, yes, no, low)],
        ),
    };
    let upper_half = if abi.has_wide_arguments() { [vec![load(offset + 4)], upper_half].concat() } else { Vec::new() };
    [upper_half, vec![load(offset)], lower_half].concat()
}

/// Finds the range that the loaded number is in, and runs its code.
fn search(ranges: &[(u32, Code)]) -> Code {
    if let [(_, only)] = ranges {
        return only.clone();
    }
    let (below, above) = ranges.split_at(ranges.len() / 2);
    let (pivot, below) = (above[0].0, search(below));
    let branch = match u8::try_from(below.len()) {
        Ok(length) => vec![Instruction(IF_AT_LEAST, length, 0, pivot)],
        Err(_) => vec![Instruction(IF_AT_LEAST, 0, 1, pivot), jump(below.len())],
    };
    [branch, below, search(above)].concat()
}

fn load(offset: u32) -> Instruction {
    Instruction(LOAD, 0, 0, offset)
}

fn jump(distance: usize) -> Instruction {
    Instruction(JUMP, 0, 0, distance as u32)
}

fn finish(verdict: u32) -> Instruction {
    Instruction(RETURN, 0, 0, verdict)
}
