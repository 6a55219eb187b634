//! Reads the type and constant declarations of one Go package. It relies on the layout that `gofmt` gives them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// The declarations of one package. Types from other packages are written `IMPORT-PATH.Name`.
#[derive(Default)]
pub struct Package {
    pub types: BTreeMap<String, Declaration>,
    pub constants: Vec<Constant>,
    /// The markers of `doc.go`.
    pub markers: Markers,
}

pub struct Declaration {
    pub markers: Markers,
    pub body: Body,
}

pub enum Body {
    Struct(Vec<Field>),
    /// `type A B`
    Defined(String),
    /// `type A = B`
    Alias(String),
}

pub struct Field {
    pub ty: String,
    pub markers: Markers,
    struct_tags: String,
}

/// A string constant.
pub struct Constant {
    pub name: String,
    pub ty: String,
    pub value: String,
    /// The constant of another package that it converts, until that has given it a value.
    pub borrowed_from: Option<String>,
}

/// The `// +name=value` lines above a declaration, without their `+`.
#[derive(Clone, Default)]
pub struct Markers(pub Vec<String>);

impl Markers {
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|marker| marker == name)
    }

    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter_map(move |marker| marker.strip_prefix(name)?.strip_prefix('='))
    }
}

impl Field {
    /// The value of a struct tag, such as `json`.
    pub fn tag(&self, key: &str) -> Option<&str> {
        let opening = format!("{key}:\"");
        let (_, rest) = self.struct_tags.split_once(&opening)?;
        rest.split('"').next()
    }
}

impl Package {
    pub fn read(directory: &Path) -> Result<Package> {
        let entries = fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.sort();
        let mut package = Package::default();
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.ends_with(".go") && !name.ends_with("_test.go") && !name.contains("generated") {
                let source = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
                if name == "doc.go" {
                    package.markers = Markers(source.lines().filter_map(marker).collect());
                }
                package.add_file(&source);
            }
        }
        Ok(package)
    }

    pub fn constant(&self, name: &str) -> Option<&str> {
        self.constants.iter().find(|constant| constant.name == name).map(|constant| constant.value.as_str())
    }

    fn add_file(&mut self, source: &str) {
        let mut imports = Imports::default();
        let mut markers = Markers::default();
        let mut lines = source.lines();
        while let Some(line) = lines.next() {
            // A type's markers may stand in a comment of their own, a blank line above its description.
            if line.is_empty() || line.starts_with("//") {
                markers.0.extend(marker(line));
                continue;
            }
            let markers = std::mem::take(&mut markers);
            let (keyword, rest) = line.split_once(' ').unwrap_or((line, ""));
            match (keyword, rest) {
                ("import", "(") => lines.by_ref().take_while(|line| *line != ")").for_each(|line| imports.add(line)),
                ("import", _) => imports.add(rest),
                ("const", "(") => {
                    self.constants.extend(
                        lines.by_ref().take_while(|line| *line != ")").filter_map(|line| constant(line, &imports)),
                    );
                }
                ("const", _) => self.constants.extend(constant(rest, &imports)),
                ("type", _) => {
                    let Some((name, definition)) = rest.split_once(' ') else { continue };
                    let body = match without_comment(definition) {
                        "struct{}" => Body::Struct(Vec::new()),
                        "struct {" => Body::Struct(fields(lines.by_ref().take_while(|line| *line != "}"), &imports)),
                        other => match other.strip_prefix("= ") {
                            Some(target) => Body::Alias(imports.qualify(target)),
                            None => Body::Defined(imports.qualify(other)),
                        },
                    };
                    self.types.insert(name.to_owned(), Declaration { markers, body });
                }
                _ => {}
            }
        }
    }
}

/// A file's import paths, by the names it calls them.
#[derive(Default)]
struct Imports(BTreeMap<String, String>);

impl Imports {
    fn add(&mut self, line: &str) {
        let mut parts = line.trim().split('"');
        let (Some(alias), Some(path)) = (parts.next(), parts.next()) else { return };
        let name = if alias.is_empty() { path.rsplit('/').next().unwrap_or(path) } else { alias.trim() };
        self.0.insert(name.to_owned(), path.to_owned());
    }

    fn qualify(&self, ty: &str) -> String {
        let qualified = ty.split_inclusive(['[', ']', '*']).map(|part| {
            let imported = part.split_once('.').and_then(|(package, name)| Some((self.0.get(package)?, name)));
            imported.map_or_else(|| part.to_owned(), |(path, name)| format!("{path}.{name}"))
        });
        qualified.collect()
    }
}

fn marker(line: &str) -> Option<String> {
    let text = line.trim().strip_prefix("//")?.trim().strip_prefix('+')?;
    Some(text.split(" # ").next()?.to_owned())
}

fn without_comment(code: &str) -> &str {
    code.split("//").next().unwrap_or(code).trim()
}

fn fields<'a>(lines: impl Iterator<Item = &'a str>, imports: &Imports) -> Vec<Field> {
    let mut fields = Vec::new();
    let mut markers = Markers::default();
    let mut lines = lines.map(str::trim);
    while let Some(line) = lines.next() {
        if line == "/*" {
            lines.find(|line| *line == "*/");
            continue;
        }
        if line.starts_with("//") {
            markers.0.extend(marker(line));
            continue;
        }
        let markers = std::mem::take(&mut markers);
        let (declaration, struct_tags) = line.split_once('`').unwrap_or((line, ""));
        // An embedded field has only a type, so the type is the last word either way.
        if let Some(ty) = without_comment(declaration).split_whitespace().last() {
            fields.push(Field { ty: imports.qualify(ty), markers, struct_tags: struct_tags.to_owned() });
        }
    }
    fields
}

/// Reads `Name Type = "value"`, `Name = Type("value")`, `Name = "value"` and `Name = Type(package.Other)`.
fn constant(line: &str, imports: &Imports) -> Option<Constant> {
    let (left, right) = line.split_once('=').filter(|_| !line.trim_start().starts_with("//"))?;
    let (conversion, value, borrowed_from) = match right.trim().split_once('"') {
        Some((conversion, rest)) => (conversion.trim_end_matches('('), rest.split('"').next()?, None),
        None => {
            let (conversion, other) = without_comment(right).strip_suffix(')')?.split_once('(')?;
            (conversion, "", Some(imports.qualify(other)))
        }
    };
    let mut words = left.split_whitespace();
    let (name, ty) = (words.next()?, words.next().unwrap_or(conversion));
    Some(Constant { name: name.to_owned(), ty: ty.to_owned(), value: value.to_owned(), borrowed_from })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_markers_fields_and_constants() {
        let mut package = Package::default();
        package.add_file(concat!(
            "import (\n\tmeta \"example.com/meta/v1\"\n\t\"example.com/units\"\n)\n\n",
            "// +first=1\n\n// Boat floats.\n// +second\ntype Boat struct {\n\tmeta.Head `json:\",inline\"`\n",
            "\t// +stale\n\n\t// +limit=3 # why\n\tLoad map[string]*units.Mass `json:\"load\" key:\"k\"`\n}\n",
            "type Rig string\n\nconst (\n\t// Old Rig = \"old\"\n\tSloop Rig = \"sloop\"\n\tYawl = Rig(\"yawl\")\n)\n",
        ));

        let boat = &package.types["Boat"];
        assert_eq!(boat.markers.0, ["first=1", "second"]);
        let Body::Struct(fields) = &boat.body else { panic!("Boat is a struct") };
        let types: Vec<_> = fields.iter().map(|field| field.ty.as_str()).collect();
        assert_eq!(types, ["example.com/meta/v1.Head", "map[string]*example.com/units.Mass"]);
        assert_eq!(fields[1].markers.0, ["limit=3"]);
        assert_eq!((fields[1].tag("json"), fields[1].tag("key")), (Some("load"), Some("k")));
        let constants: Vec<_> = package.constants.iter().map(|c| (c.ty.as_str(), c.value.as_str())).collect();
        assert_eq!(constants, [("Rig", "sloop"), ("Rig", "yawl")]);
    }
}
