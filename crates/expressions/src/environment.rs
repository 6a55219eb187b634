//! What an expression may refer to.

use std::sync::Arc;

use crate::declaration::{Declaration, Object};
use crate::{CompileError, Program, Type};

/// The variable through which definitions are reached.
pub(crate) const DEFINITIONS: &str = "variables";

/// The variables that expressions may use. Every function library is always there.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    variables: Vec<Arc<Variable>>,
    definitions: Option<Vec<Arc<Definition>>>,
    constructors: bool,
    bind: bool,
}

#[derive(Debug)]
pub(crate) struct Variable {
    pub name: Box<str>,
    pub declaration: Declaration,
}

/// One of a policy's `variables`.
#[derive(Debug)]
pub(crate) struct Definition {
    pub name: Box<str>,
    pub program: Program,
}

impl Environment {
    pub fn new() -> Environment {
        Environment::default()
    }

    /// Declares a variable, in place of any other of that name. The name may have a dot in it.
    pub fn variable(mut self, name: &str, declaration: Declaration) -> Environment {
        self.variables.push(Arc::new(Variable { name: name.into(), declaration }));
        self
    }

    /// Makes `variables.NAME` the value of `program`, which runs when first used and at most once per [`Bindings`].
    ///
    /// [`Bindings`]: crate::Bindings
    pub fn define(mut self, name: &str, program: Program) -> Environment {
        self.definitions.get_or_insert_default().push(Arc::new(Definition { name: name.into(), program }));
        self
    }

    /// Declares `variables` even while nothing is defined, as a policy does.
    pub fn with_definitions(mut self) -> Environment {
        self.definitions.get_or_insert_default();
        self
    }

    /// Allows `Object{...}`, `Object.spec{...}` and `JSONPatch{...}`, which mutations return, and `jsonpatch.escapeKey`.
    pub fn with_constructors(self) -> Environment {
        Environment { constructors: true, ..self }
    }

    /// Allows `cel.bind(name, value, body)`, which device selectors have.
    pub fn with_bind(self) -> Environment {
        Environment { bind: true, ..self }
    }

    /// Parses and checks an expression.
    pub fn compile(&self, source: &str) -> Result<Program, CompileError> {
        Program::compile(self, source)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Arc<Variable>> {
        self.variables.iter().rfind(|variable| &*variable.name == name)
    }

    pub(crate) fn definition(&self, name: &str) -> Option<&Arc<Definition>> {
        self.definitions.as_ref()?.iter().rfind(|definition| &*definition.name == name)
    }

    /// All the definitions, and the type of `variables`.
    pub(crate) fn definitions(&self) -> Option<(&[Arc<Definition>], Type)> {
        let definitions = self.definitions.as_ref()?;
        let fields = definitions.iter().map(|definition| (&*definition.name, Declaration::of(definition.ty())));
        Some((definitions, Declaration::object("kubernetes.variables", fields).ty().clone()))
    }

    pub(crate) fn has_bind(&self) -> bool {
        self.bind
    }

    pub(crate) fn has_constructors(&self) -> bool {
        self.constructors
    }

    /// The type that `name{...}` makes.
    pub(crate) fn constructor(&self, name: &str) -> Option<Type> {
        if !self.constructors {
            return None;
        }
        if name == "JSONPatch" {
            let text = ["op", "from", "path"].map(|field| (field, Declaration::string()));
            let fields = text.into_iter().chain([("value", Declaration::dynamic())]);
            return Some(Declaration::object(name, fields).ty().clone());
        }
        (name == "Object" || name.starts_with("Object.")).then(|| Object::open(name))
    }
}

impl Definition {
    /// Upstream keeps scalars, lists and maps; other types become `dyn`.
    pub fn ty(&self) -> Type {
        fn erase(ty: &Type) -> Type {
            match ty {
                Type::List(item) => Type::list(erase(item)),
                Type::Map(key, value) => Type::map(erase(key), erase(value)),
                Type::Object(_) | Type::Opaque(_) | Type::Optional(_) | Type::Type => Type::Dyn,
                plain => plain.clone(),
            }
        }
        erase(self.program.result_type())
    }
}
