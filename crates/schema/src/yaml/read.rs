//! Builds JSON trees from YAML events, without recursion.

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, ScanError};

use super::scalar;
use crate::json::Decoded;
use crate::path::note_once;
use crate::{Error, MAX_DEPTH};

/// How many nodes the anchors and aliases of one input may copy.
const MAX_COPIED_NODES: usize = 250_000;

/// A long scalar counts as a node for each of this many bytes, or a few aliases could fill memory.
const BYTES_PER_NODE: usize = 64;

/// How many spellings that only Go's parser accepts are rewritten in one input. Each costs a new parse.
const MAX_REWRITES: usize = 32;

/// What was read.
pub(super) struct Stream {
    pub documents: Vec<Decoded>,
    /// The line and the key of the first duplicates.
    pub repeated_keys: Vec<(usize, String)>,
}

/// Reads the first `limit` documents.
pub(super) fn stream(mut text: Cow<'_, str>, limit: usize) -> Result<Stream, Error> {
    let mut rewrites = 0;
    loop {
        let error = match parse(&text, limit) {
            Ok(stream) => return Ok(stream),
            Err(Failure::Tree(error)) => return Err(error),
            Err(Failure::Syntax(error)) => error,
        };
        match rewrite(&text, &error).filter(|_| rewrites < MAX_REWRITES) {
            Some(rewritten) => text = rewritten.into(),
            None => return Err(Error::Yaml { line: error.marker().line(), problem: error.info() }),
        }
        rewrites += 1;
    }
}

/// Go's parser is laxer than the specification about `[sh, -]` and `"text"# comment`.
fn rewrite(text: &str, error: &ScanError) -> Option<String> {
    let (before, after) = text.split_at_checked(error.marker().byte_offset()?)?;
    match error.kind() {
        ErrorKind::CommentNotSeparated => Some(format!("{before} {after}")),
        ErrorKind::PlainScalarStartsWithDashFlowIndicator => Some(format!("{before}'-'{}", after.strip_prefix('-')?)),
        _ => None,
    }
}

enum Failure {
    Syntax(ScanError),
    Tree(Error),
}

fn parse(text: &str, limit: usize) -> Result<Stream, Failure> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    options.block_scalar_eof_without_line_feed = true;
    // The tree builder enforces the real limit, which counts both styles together.
    options.flow_nesting_limit = MAX_DEPTH + 1;
    options.block_nesting_limit = MAX_DEPTH + 1;

    let mut builder = TreeBuilder::default();
    let mut documents = Vec::new();
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(Failure::Syntax)?;
        if matches!(event, Event::DocumentEnd { .. }) {
            documents.push(std::mem::take(&mut builder.document));
        }
        if documents.len() == limit {
            break;
        }
        builder.line = span.start.line();
        builder.accept(event).map_err(|problem| Failure::Tree(Error::Yaml { line: span.start.line(), problem }))?;
    }
    Ok(Stream { documents, repeated_keys: builder.repeated_keys })
}

#[derive(Clone)]
struct Node {
    value: Value,
    size: usize,
    /// The levels of collections in it, itself included.
    height: usize,
}

/// A collection whose end has not come yet.
struct Open {
    node: Node,
    anchor: usize,
    /// In a mapping, the key whose value comes next.
    key: Option<Key>,
    key_line: usize,
    /// Keys that came from a merge, and so are no duplicates when set again.
    merged: HashSet<String>,
}

enum Key {
    Name(String),
    /// `<<`
    Merge,
}

#[derive(Default)]
struct TreeBuilder {
    document: Decoded,
    open: Vec<Open>,
    anchors: HashMap<usize, Node>,
    copied_nodes: usize,
    /// Where the event in hand starts.
    line: usize,
    repeated_keys: Vec<(usize, String)>,
}

impl TreeBuilder {
    fn accept(&mut self, event: Event<'_>) -> Result<(), String> {
        match event {
            Event::SequenceStart { anchor_id, .. } => self.start(Value::Array(Vec::new()), anchor_id),
            Event::MappingStart { anchor_id, .. } => self.start(Value::Object(Map::new()), anchor_id),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                self.open.pop().map_or(Ok(()), |open| self.add(open.node, open.anchor))
            }
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let plain = matches!(style, ScalarStyle::Plain { .. });
                if let Some(Open { node: Node { value: Value::Object(_), .. }, key: key @ None, .. }) =
                    self.open.last_mut()
                    && plain
                    && value == "<<"
                {
                    *key = Some(Key::Merge);
                    return Ok(());
                }
                let tag = tag.as_ref().map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:").unwrap_or_default());
                let size = 1 + value.len() / BYTES_PER_NODE;
                self.add(Node { value: scalar::to_json(&value, plain, tag.as_deref())?, size, height: 0 }, anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let node = self.anchors.get(&anchor_id).ok_or("an anchor's value contains itself")?;
                let node = copy(node, &mut self.copied_nodes)?;
                self.add(node, 0)
            }
            _ => Ok(()),
        }
    }

    fn start(&mut self, value: Value, anchor: usize) -> Result<(), String> {
        self.check_depth(1)?;
        self.open.push(Open {
            node: Node { value, size: 1, height: 1 },
            anchor,
            key: None,
            key_line: 0,
            merged: HashSet::default(),
        });
        Ok(())
    }

    fn check_depth(&self, height: usize) -> Result<(), String> {
        if self.open.len() + height > MAX_DEPTH { Err(format!("exceeded max depth of {MAX_DEPTH}")) } else { Ok(()) }
    }

    /// Puts a finished node in its place. The parser numbers anchors from 1.
    fn add(&mut self, node: Node, anchor: usize) -> Result<(), String> {
        self.check_depth(node.height)?;
        if anchor != 0 {
            self.anchors.insert(anchor, copy(&node, &mut self.copied_nodes)?);
        }
        let Some((parent, ancestors)) = self.open.split_last_mut() else {
            self.document.value = node.value;
            return Ok(());
        };
        parent.node.size += node.size;
        parent.node.height = parent.node.height.max(node.height + 1);
        match (&mut parent.node.value, parent.key.take()) {
            (Value::Array(items), _) => items.push(node.value),
            (Value::Object(members), Some(Key::Merge)) => merge(node.value, members, &mut parent.merged)?,
            (Value::Object(members), Some(Key::Name(name))) => {
                if !parent.merged.remove(&name) && members.contains_key(&name) {
                    note_once(&mut self.document.duplicates, || path(ancestors, &name));
                    if self.repeated_keys.len() < self.document.duplicates.len() {
                        self.repeated_keys.push((parent.key_line, name.clone()));
                    }
                }
                members.insert(name, node.value);
            }
            _ => (parent.key, parent.key_line) = (Some(Key::Name(scalar::to_key(node.value)?)), self.line),
        }
        Ok(())
    }
}

fn copy(node: &Node, copied_nodes: &mut usize) -> Result<Node, String> {
    *copied_nodes += node.size;
    if *copied_nodes > MAX_COPIED_NODES {
        return Err(format!("document contains excessive aliasing: more than {MAX_COPIED_NODES} nodes"));
    }
    Ok(node.clone())
}

/// Of several merged mappings the first wins. Against the specification, Go lets them replace keys set above them.
fn merge(source: Value, members: &mut Map<String, Value>, merged: &mut HashSet<String>) -> Result<(), String> {
    let sources = match source {
        Value::Array(sources) => sources,
        single => vec![single],
    };
    for source in sources.into_iter().rev() {
        let Value::Object(source) = source else {
            return Err("map merge requires map or sequence of maps as the value".to_owned());
        };
        merged.extend(source.keys().cloned());
        members.extend(source);
    }
    Ok(())
}

fn path(ancestors: &[Open], name: &str) -> String {
    let steps = ancestors.iter().map(|open| match (&open.node.value, &open.key) {
        (Value::Array(items), _) => format!("[{}]", items.len()),
        (_, Some(Key::Name(key))) => format!(".{key}"),
        _ => String::new(),
    });
    let path = format!("{}.{name}", steps.collect::<String>());
    path.strip_prefix('.').unwrap_or(&path).to_owned()
}
