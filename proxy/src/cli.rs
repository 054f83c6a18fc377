//! The command line.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser};
use pg_deputy_core::key::SigningKey;

use crate::{check, serve};

/// Lets AI agents use Postgres on their users' behalf.
#[derive(Parser)]
#[command(name = "pg-deputy", version)]
pub enum Command {
    /// Run the proxy. SIGHUP reloads the config, and SIGTERM drains.
    Serve(ConfigFile),
    /// Write a new private key for an agent, and print its thumbprint.
    Keygen {
        /// The file to create.
        path: PathBuf,
    },
    /// Find what is wrong with the config, the issuer and the database.
    Check {
        #[command(flatten)]
        file: ConfigFile,
        #[command(flatten)]
        options: check::Options,
    },
    /// Print a shell's completion script.
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct ConfigFile {
    /// The TOML config.
    #[arg(long, short, env = "PG_DEPUTY_CONFIG", value_name = "FILE")]
    config: PathBuf,
}

impl Command {
    pub fn run(self) -> Result<ExitCode, String> {
        let (output, succeeded) = match self {
            Self::Serve(file) => return serve::run(&file.config).map(|()| ExitCode::SUCCESS),
            Self::Keygen { path } => (keygen(&path)?.into_bytes(), true),
            Self::Check { file, options } => {
                let report = check::run(&file.config, &options)?;
                (report.render(options.json).into_bytes(), report.ok)
            }
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "pg-deputy", &mut script);
                (script, true)
            }
        };
        match io::stdout().write_all(&output) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(format!("cannot write the output: {error}"))
            }
            _ => Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        }
    }
}

fn keygen(path: &Path) -> Result<String, String> {
    let key = SigningKey::generate();
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    let written = file.and_then(|mut file| {
        file.write_all(key.to_pem().expose().as_bytes())?;
        file.sync_all()
    });
    match written {
        Ok(()) => Ok(format!("{}\n", key.thumbprint())),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(format!(
            "{} exists, and a key is never overwritten: choose another path",
            path.display()
        )),
        Err(error) => Err(format!("cannot write {}: {error}", path.display())),
    }
}
