//! Rewrites the arguments into the form that argh takes. By itself it knows neither `--flag=value` nor variables.

use std::collections::BTreeMap;
use std::env::{self, VarError};

use anyhow::{Context, Result, anyhow, bail};
use argh::{CommandInfoWithArgs, FlagInfo, FlagInfoKind};

pub fn from_process(program: &CommandInfoWithArgs) -> Result<Vec<String>> {
    let given = env::args_os().skip(1).map(|word| word.into_string().map_err(|word| anyhow!("{word:?} is not UTF-8")));
    let mut given = given.collect::<Result<Vec<_>>>()?.into_iter();
    let mut own = Scope::new(program.flags);
    let mut command: Option<Scope> = None;
    let mut command_name = None;

    while let Some(word) = given.next() {
        let (name, attached) = match word.split_once('=') {
            Some((name, value)) if name.starts_with("--") => (name, Some(value)),
            _ => (word.as_str(), None),
        };
        let name = if name == "-h" { "--help" } else { name };
        // The program's own flags may stand after the command too.
        let scope = match &mut command {
            Some(command) if command.flag(name).is_some() || own.flag(name).is_none() => command,
            _ => &mut own,
        };
        match scope.flag(name) {
            Some(flag) if flag.kind == FlagInfoKind::Switch => scope.add(flag, attached.unwrap_or("true"))?,
            Some(flag) => {
                let value = attached.map(str::to_owned).or_else(|| given.next().filter(|next| !next.starts_with("--")));
                scope.add(flag, &value.ok_or_else(|| anyhow!("{name} needs a value"))?)?;
            }
            None => match program.commands.iter().find(|it| it.name == name && command_name.is_none()) {
                Some(found) => {
                    command_name = Some(found.name);
                    command = Some(Scope::new(found.command.flags));
                }
                None => scope.words.push(name.to_owned()),
            },
        }
    }
    // argh takes nothing after a request for help, so the variables must stay out of it.
    let wants_help = own.wants_help() || command.as_ref().is_some_and(Scope::wants_help);
    let finish = |scope: Scope| if wants_help { Ok(scope.words) } else { scope.with_variables() };
    // argh wants the program's own flags before the command's name, wherever the user put them.
    let mut words = finish(own)?;
    if let (Some(name), Some(command)) = (command_name, command) {
        words.push(name.to_owned());
        words.extend(finish(command)?);
    }
    Ok(words)
}

/// The words for the `server` command as if these were the only variables. A name that no flag reads is an error.
pub fn from_variables(flags: &[FlagInfo], variables: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let mut scope = Scope::new(flags);
    for (name, value) in variables {
        let flag = flags.iter().find(|flag| variable_of(flag) == Some(name));
        let flag = flag.with_context(|| format!("{name:?} is not one of the variables that `server --help` lists"))?;
        scope.add(flag, value)?;
    }
    Ok(scope.words)
}

/// The flags of the program or of one command, and the words for them so far.
struct Scope<'a> {
    flags: &'a [FlagInfo<'a>],
    given: Vec<&'a str>,
    words: Vec<String>,
}

impl<'a> Scope<'a> {
    fn new(flags: &'a [FlagInfo<'a>]) -> Self {
        Self { flags, given: Vec::new(), words: Vec::new() }
    }

    fn flag(&self, name: &str) -> Option<&'a FlagInfo<'a>> {
        self.flags.iter().find(|flag| flag.long == name)
    }

    /// An empty value leaves the default, as templates and environment files expect.
    fn add(&mut self, flag: &FlagInfo<'a>, value: &str) -> Result<()> {
        self.given.push(flag.long);
        match (&flag.kind, value.trim()) {
            (_, "") | (FlagInfoKind::Switch, "false" | "0") => {}
            (FlagInfoKind::Switch, "true" | "1") => self.words.push(flag.long.to_owned()),
            (FlagInfoKind::Switch, _) => bail!("{} takes true or false, not {value:?}", flag.long),
            (_, value) => self.words.extend([flag.long.to_owned(), value.to_owned()]),
        }
        Ok(())
    }

    fn wants_help(&self) -> bool {
        self.given.contains(&"--help") || self.words.first().is_some_and(|word| word == "help")
    }

    fn with_variables(mut self) -> Result<Vec<String>> {
        for flag in self.flags {
            let Some(name) = variable_of(flag).filter(|_| !self.given.contains(&flag.long)) else {
                continue;
            };
            match env::var(name) {
                Ok(value) => self.add(flag, &value)?,
                Err(VarError::NotPresent) => {}
                Err(VarError::NotUnicode(_)) => bail!("${name} is not UTF-8"),
            }
        }
        Ok(self.words)
    }
}

/// A flag's help ends with its variable, as `[$NAME]`, so the two cannot disagree. A test in `mod.rs` fails if a
/// help text names a variable in any other way.
pub fn variable_of<'a>(flag: &FlagInfo<'a>) -> Option<&'a str> {
    Some(flag.description.strip_suffix(']')?.rsplit_once("[$")?.1)
}
