//! Flags that choose and configure admission plugins.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use keelson_apiserver::AdmissionSettings;
use serde_json::Value;

#[derive(Args, Default)]
#[command(next_help_heading = "Admission")]
pub struct AdmissionFlags {
    /// Admission plugins to run besides the default ones: AlwaysPullImages, DenyServiceExternalIPs
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    enable_admission_plugins: Vec<String>,

    /// Admission plugins not to run
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    disable_admission_plugins: Vec<String>,

    /// An AdmissionConfiguration, with the settings of Pod Security and the folders of static policies and webhooks
    #[arg(long, value_name = "FILE")]
    admission_control_config_file: Option<PathBuf>,
}

impl AdmissionFlags {
    pub fn settings(&self) -> Result<AdmissionSettings> {
        let mut settings = AdmissionSettings::default();
        let switches = [
            ("--enable-admission-plugins", &self.enable_admission_plugins, true),
            ("--disable-admission-plugins", &self.disable_admission_plugins, false),
        ];
        for (flag, names, is_on) in switches {
            for name in names.iter().filter(|name| !name.is_empty()) {
                settings.switch(name, is_on).map_err(|fault| anyhow!("{flag}: {fault}"))?;
            }
        }
        if let Some(file) = &self.admission_control_config_file {
            let read = |path: &str| {
                read_document(&file.parent().unwrap_or(file).join(path)).map_err(|error| format!("{error:#}"))
            };
            settings.configure(&read_document(file)?, read).map_err(|fault| anyhow!("{}: {fault}", file.display()))?;
        }
        Ok(settings)
    }
}

/// The one YAML or JSON document in `file`.
pub fn read_document(file: &Path) -> Result<Value> {
    let name = file.display();
    let bytes = fs::read(file).with_context(|| format!("cannot read {name}"))?;
    match keelson_schema::yaml::decode_all(&bytes).with_context(|| name.to_string())?.as_mut_slice() {
        [document] if document.duplicates.is_empty() => Ok(document.value.take()),
        [document] => bail!("{name}: {:?} is set twice", document.duplicates[0]),
        _ => bail!("{name}: there must be one YAML document"),
    }
}
