//! Writes the API catalog, a table of facts about every type, from Kubernetes' published Go declarations.
//!
//! The format is described beside its reader, in `keelson-schema`.

mod facts;
mod go;
mod proto;
mod sources;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use facts::Lifecycle;
use go::{Body, Declaration, Field};
use sources::Source;

/// The minor version of Kubernetes that the checkouts are at.
const RELEASE: u32 = 36;

/// Types of `meta/v1` that travel alone, though they do not say their own kind.
const OTHER_ROOTS: [&str; 2] = ["Patch", "WatchEvent"];

/// Rewrites `crates/schema/catalog.tsv` from the checkouts in `root`.
pub fn generate(root: &Path) -> Result<()> {
    let sources = sources::read(root)?;
    let mut table = Table { sources: &sources, entries: BTreeMap::new() };
    for source in &sources {
        for name in source.go.types.keys() {
            if table.is_root(source, name)? {
                table.reference(source, source, name).with_context(|| format!("in {}.{name}", source.id))?;
            }
        }
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("crates").join("schema/catalog.tsv");
    fs::write(&path, table.render()).with_context(|| format!("cannot write {}", path.display()))?;
    println!("wrote {} types to {}", table.entries.len(), path.display());
    Ok(())
}

/// The types reached so far from the kinds that are served.
struct Table<'a> {
    sources: &'a [Source],
    /// The lines of each type, by package id and name.
    entries: BTreeMap<(&'a str, &'a str), String>,
}

impl<'a> Table<'a> {
    fn is_root(&self, source: &'a Source, name: &'a str) -> Result<bool> {
        if source.id == "meta/v1" && OTHER_ROOTS.contains(&name) {
            return Ok(true);
        }
        let (_, _, declaration) = self.find(source, name)?;
        let fields = self.struct_fields(source, declaration).map_or(&[][..], |(_, fields)| fields);
        if source.version().is_empty() || !fields.iter().any(is_type_meta) {
            return Ok(false);
        }
        Ok(match Lifecycle::of(source, &declaration.markers) {
            Some(lifecycle) => lifecycle.deprecated_and_removed.is_none_or(|(_, removed)| removed > RELEASE),
            // In a version whose other kinds have lifecycles, one without is a leftover.
            None => {
                let has_lifecycle = |other: &Declaration| Lifecycle::of(source, &other.markers).is_some();
                !facts::is_prerelease(source) || !source.go.types.values().any(has_lifecycle)
            }
        })
    }

    /// Finds the declaration of the type that `source` calls `ty`.
    fn find(&self, source: &'a Source, ty: &str) -> Result<(&'a Source, &'a str, &'a Declaration)> {
        let (source, name) = match ty.rsplit_once('.') {
            Some((path, name)) => (self.sources.iter().find(|source| source.import_path == path), name),
            None => (Some(source), ty),
        };
        let found = source.and_then(|source| Some((source, source.go.types.get_key_value(name)?)));
        let (source, (name, declaration)) = found.with_context(|| format!("{ty} is not declared"))?;
        Ok((source, name, declaration))
    }

    /// The fields of a struct, or of the struct that a type is defined as, with the package that declares them.
    fn struct_fields(&self, source: &'a Source, declaration: &'a Declaration) -> Option<(&'a Source, &'a [Field])> {
        match &declaration.body {
            Body::Struct(fields) => Some((source, fields)),
            Body::Defined(ty) => {
                let (source, _, declaration) = self.find(source, ty).ok()?;
                self.struct_fields(source, declaration)
            }
            Body::Alias(_) => None,
        }
    }

    /// Spells the Go type `ty`, written in `source`, for a line of the package `reader`, and adds what it refers to.
    fn reference(&mut self, reader: &Source, source: &'a Source, ty: &str) -> Result<String> {
        let ty = ty.trim_start_matches('*');
        match ty {
            "string" | "bool" | "int32" | "int64" | "float64" => return Ok(ty.to_owned()),
            "[]byte" => return Ok("bytes".to_owned()),
            "interface{}" => return Ok("raw".to_owned()),
            _ => {}
        }
        if let Some(element) = ty.strip_prefix("[]") {
            return Ok(format!("[]{}", self.reference(reader, source, element)?));
        }
        if let Some((key, element)) = ty.strip_prefix("map[").and_then(|rest| rest.split_once(']')) {
            let key = self.reference(reader, source, key)?;
            return Ok(format!("map[{key}]{}", self.reference(reader, source, element)?));
        }
        let (source, name, declaration) = self.find(source, ty)?;
        match &declaration.body {
            Body::Alias(target) => return self.reference(reader, source, target),
            // How a list merges is stated by each field that has one, so it gets no entry of its own.
            Body::Defined(target) if target.starts_with("[]") && !source.messages.contains_key(name) => {
                return self.reference(reader, source, target);
            }
            _ => {}
        }
        let key = (source.id.as_str(), name);
        if !self.entries.contains_key(&key) {
            // The placeholder ends the recursion of a type that contains itself.
            self.entries.insert(key, String::new());
            let facts = facts::of_type(source, name, &declaration.markers);
            let entry = self.entry(source, name, declaration, &facts).with_context(|| format!("in {name}"))?;
            self.entries.insert(key, entry);
        }
        Ok(if reader.id == source.id { name.to_owned() } else { format!("{}.{name}", source.id) })
    }

    fn entry(&mut self, source: &'a Source, name: &str, declared: &'a Declaration, facts: &[String]) -> Result<String> {
        if let Some(encoding) = source.special_encoding(name) {
            return Ok(line(&[name, encoding], &[]));
        }
        if let Some((declared_in, fields)) = self.struct_fields(source, declared) {
            let fields = self.field_lines(source, declared_in, fields, source.messages.get(name))?;
            return Ok(line(&[name, "struct"], facts) + &fields);
        }
        let Body::Defined(target) = &declared.body else { bail!("an alias has no entry") };
        let structure = self.reference(source, source, target)?;
        Ok(match structure.strip_prefix("[]").filter(|_| source.messages.contains_key(name)) {
            Some(element) => line(&[name, &format!("wrapped-list {element}")], facts),
            None => line(&[name, &structure], facts),
        })
    }

    fn field_lines(
        &mut self,
        reader: &Source,
        source: &'a Source,
        fields: &[Field],
        numbers: Option<&Vec<u32>>,
    ) -> Result<String> {
        let fields: Vec<_> = fields.iter().filter(|field| field.tag("json") != Some("-")).collect();
        let in_protobuf = |field: &Field| !is_type_meta(field) && field.tag("protobuf") != Some("-");
        let count = fields.iter().filter(|field| in_protobuf(field)).count();
        ensure!(numbers.is_none_or(|numbers| numbers.len() == count), "generated.proto lists other fields");
        let mut numbers = numbers.into_iter().flatten();

        let mut lines = Vec::new();
        for field in fields {
            let number = if in_protobuf(field) { numbers.next().copied().unwrap_or(0) } else { 0 };
            let json = field.tag("json").with_context(|| format!("a field of type {} has no JSON name", field.ty))?;
            let (name, options) = json.split_once(',').unwrap_or((json, ""));
            let ty = self.reference(reader, source, &field.ty)?;
            let columns = ["", name, &number.to_string(), &ty, &flags(field, name, options)];
            lines.push((number, line(&columns, &facts::of_field(source, field)?)));
        }
        lines.sort_by_key(|(number, _)| *number);
        Ok(lines.into_iter().map(|(_, line)| line).collect())
    }

    fn render(&self) -> String {
        let mut text = format!("# Kubernetes v1.{RELEASE}. Written by `cargo xtask catalog`; do not edit.\n");
        for source in self.sources {
            let mut entries = self.entries.iter().filter(|((id, _), _)| *id == source.id).peekable();
            if entries.peek().is_some() {
                text.push('\n');
                text += &line(&["package", &source.id, source.group(), source.version(), &source.model_prefix()], &[]);
                text.extend(entries.map(|(_, entry)| entry.as_str()));
            }
        }
        text
    }
}

fn is_type_meta(field: &Field) -> bool {
    field.ty.rsplit('.').next() == Some("TypeMeta")
}

fn flags(field: &Field, name: &str, options: &str) -> String {
    let has = |option| options.split(',').any(|one| one == option);
    let optional = field.markers.has("optional") || has("omitempty") || name.is_empty();
    let flags = [
        ('p', field.ty.starts_with('*')),
        ('e', has("omitempty")),
        ('z', has("omitzero")),
        ('i', name.is_empty()),
        ('r', field.markers.has("required") || !optional),
    ];
    let set: String = flags.iter().filter(|(_, set)| *set).map(|(flag, _)| flag).collect();
    if set.is_empty() { "-".to_owned() } else { set }
}

fn line(columns: &[&str], facts: &[String]) -> String {
    let columns: Vec<_> = columns.iter().copied().chain(facts.iter().map(String::as_str)).collect();
    columns.join("\t") + "\n"
}
