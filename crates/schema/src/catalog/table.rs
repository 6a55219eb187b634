//! Reads `catalog.tsv`, which `cargo xtask catalog` writes.
//!
//! Columns are separated by tabs. There are three kinds of line:
//!
//! ```text
//! package  ID  GROUP  VERSION  MODEL-PREFIX
//! NAME  STRUCTURE  FACT...                      a named type of that package
//!     JSON-NAME  NUMBER  TYPE  FLAGS  FACT...   a field of that type; the line starts with a tab
//! ```
//!
//! A type is a scalar's keyword, `NAME`, `ID.NAME`, `[]TYPE` or `map[TYPE]TYPE`. A structure is a type, `struct`, or
//! the keyword of a special encoding. Flags are `p`ointer, omit`e`mpty, omit`z`ero, `i`nline and `r`equired.
//! A fact is `name=value`.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt};

use super::{Builder, Catalog, Fact, FieldDef, PackageDef, Repr, Span, TypeDef, TypeId};

/// Parses the table, or returns the first line that is malformed.
pub(super) fn load(text: &'static str) -> Result<Catalog, &'static str> {
    let mut loader = Loader {
        text,
        builder: Builder { catalog: Catalog { text: Cow::Borrowed(text), ..Catalog::default() } },
        ids: HashMap::with_capacity(2048),
        package: "",
        current: TypeId::default(),
    };
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let mut columns = Columns(line);
        let read = match columns.next() {
            Some("") => loader.field(columns),
            Some("package") => loader.package(columns),
            name => name.and_then(|name| loader.named_type(name, columns)),
        };
        read.ok_or(line)?;
    }
    Ok(loader.builder.finish())
}

/// Splits a line at its tabs. Columns are so short that `str::split` spends most of its time setting up.
struct Columns(&'static str);

impl Iterator for Columns {
    type Item = &'static str;

    fn next(&mut self) -> Option<&'static str> {
        let line = self.0;
        let end = line.bytes().position(|byte| byte == b'\t').unwrap_or(line.len());
        self.0 = line.get(end + 1..).unwrap_or_default();
        (!line.is_empty()).then(|| &line[..end])
    }
}

struct Loader {
    text: &'static str,
    builder: Builder,
    /// By package and name. A type gets its id when it is first mentioned, which may be before it is declared.
    ids: HashMap<(&'static str, &'static str), TypeId>,
    package: &'static str,
    current: TypeId,
}

impl Loader {
    fn package(&mut self, mut columns: Columns) -> Option<()> {
        self.package = columns.next()?;
        let start = self.builder.catalog.named.len();
        let package = PackageDef {
            group: self.span(columns.next()?),
            version: self.span(columns.next()?),
            model_prefix: self.span(columns.next()?),
            named: Span::new(start, start),
        };
        self.builder.catalog.packages.push(package);
        Some(())
    }

    fn named_type(&mut self, name: &'static str, mut columns: Columns) -> Option<()> {
        let structure = columns.next()?;
        let mut def = match structure.split_once(' ') {
            Some((encoding, element)) => TypeDef {
                repr: keyword(encoding)?,
                element: self.reference(element, Span::default())?,
                ..TypeDef::default()
            },
            None => self.structure(structure)?,
        };
        def.name = self.span(name);
        def.facts = self.facts(columns)?;
        self.current = self.id(self.package, name);

        let catalog = &mut self.builder.catalog;
        def.fields = Span::new(catalog.fields.len(), catalog.fields.len());
        def.package = Some(u16::try_from(catalog.packages.len().checked_sub(1)?).ok()?);
        catalog.types[self.current.index()] = def;
        catalog.named.push(self.current);
        catalog.packages.last_mut()?.named.end += 1;
        Some(())
    }

    fn field(&mut self, mut columns: Columns) -> Option<()> {
        let (name, number, ty, flags) = (columns.next()?, columns.next()?, columns.next()?, columns.next()?);
        let facts = self.facts(columns)?;
        let has = |flag| flags.bytes().any(|byte| byte == flag);
        let def = FieldDef {
            name: self.span(name),
            facts,
            ty: self.reference(ty, facts)?,
            number: number.parse().ok()?,
            pointer: has(b'p'),
            omit_empty: has(b'e'),
            omit_zero: has(b'z'),
            inline: has(b'i'),
            required: has(b'r'),
            has_default: false,
        };
        let catalog = &mut self.builder.catalog;
        catalog.fields.push(def);
        catalog.types.get_mut(self.current.index())?.fields.end += 1;
        Some(())
    }

    /// Resolves a type. A list or map is made anew for each field, whose `facts` say how it merges.
    fn reference(&mut self, ty: &'static str, facts: Span) -> Option<TypeId> {
        if ty.bytes().any(|byte| byte == b'[') {
            let def = TypeDef { facts, ..self.structure(ty)? };
            return Some(self.builder.push(def));
        }
        if let Some(dot) = ty.bytes().position(|byte| byte == b'.') {
            return Some(self.id(&ty[..dot], &ty[dot + 1..]));
        }
        let Some(repr) = keyword(ty) else { return Some(self.id(self.package, ty)) };
        let id = self.id("", ty);
        self.builder.catalog.types[id.index()].repr = repr;
        Some(id)
    }

    fn structure(&mut self, ty: &'static str) -> Option<TypeDef> {
        let (repr, key, element) = if let Some(element) = ty.strip_prefix("[]") {
            (Repr::List, None, element)
        } else if let Some(rest) = ty.strip_prefix("map[") {
            let (key, element) = rest.split_once(']')?;
            (Repr::Map, Some(key).filter(|key| *key != "string"), element)
        } else {
            return Some(TypeDef { repr: keyword(ty)?, ..TypeDef::default() });
        };
        let key = key.and_then(|key| self.reference(key, Span::default()));
        Some(TypeDef { repr, key, element: self.reference(element, Span::default())?, ..TypeDef::default() })
    }

    fn id(&mut self, package: &'static str, name: &'static str) -> TypeId {
        *self.ids.entry((package, name)).or_insert_with(|| self.builder.push(TypeDef::default()))
    }

    fn facts(&mut self, columns: Columns) -> Option<Span> {
        let start = self.builder.catalog.facts.len();
        for column in columns {
            let equals = column.bytes().position(|byte| byte == b'=')?;
            let fact = (fact(&column[..equals])?, self.span(&column[equals + 1..]));
            self.builder.catalog.facts.push(fact);
        }
        Some(Span::new(start, self.builder.catalog.facts.len()))
    }

    /// Where `part`, a slice of the table, lies in it.
    fn span(&self, part: &'static str) -> Span {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        Span::new(start, start + part.len())
    }
}

fn keyword(word: &str) -> Option<Repr> {
    Some(match word {
        "struct" => Repr::Struct,
        "string" => Repr::String,
        "bool" => Repr::Bool,
        "int32" => Repr::Int32,
        "int64" => Repr::Int64,
        "float64" => Repr::Float,
        "bytes" => Repr::Bytes,
        "quantity" => Repr::Quantity,
        "int-or-string" => Repr::IntOrString,
        "time" => Repr::Time,
        "micro-time" => Repr::MicroTime,
        "duration" => Repr::Duration,
        "raw" => Repr::Raw,
        "wrapped-list" => Repr::WrappedList,
        "schema-or-bool" => Repr::SchemaOrBool,
        "schema-or-schemas" => Repr::SchemaOrSchemas,
        "schema-or-strings" => Repr::SchemaOrStrings,
        _ => return None,
    })
}

fn fact(name: &str) -> Option<Fact> {
    Some(match name {
        "default" => Fact::Default,
        "enum" => Fact::Enum,
        "gate" => Fact::FeatureGate,
        "list" => Fact::ListType,
        "key" => Fact::ListKey,
        "map" => Fact::MapType,
        "patch" => Fact::PatchStrategy,
        "mergeKey" => Fact::PatchMergeKey,
        "tag" => Fact::Tag,
        "union" => Fact::Union,
        "introduced" => Fact::Introduced,
        "deprecated" => Fact::Deprecated,
        "removed" => Fact::Removed,
        "replacement" => Fact::Replacement,
        _ => return None,
    })
}
