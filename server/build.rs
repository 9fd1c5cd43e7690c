//! Builds the dashboard into `OUT_DIR/dashboard`. It works on a copy of `web/`, as the source tree may be read-only.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, io};

const LOCK_FILE: &str = "package-lock.json";
/// All of `web/` that the build reads.
const SOURCES: [&str; 6] = ["index.html", "package.json", LOCK_FILE, "src", "tsconfig.json", "vite.config.ts"];

fn main() {
    if let Err(error) = build() {
        println!("cargo::error=The dashboard cannot be built: {error}");
        // Cargo shows what npm printed only if this program fails.
        process::exit(1);
    }
}

fn build() -> io::Result<()> {
    let web = Path::new("../web");
    let copy = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("web");
    fs::create_dir_all(&copy)?;
    for name in SOURCES {
        println!("cargo::rerun-if-changed={}", web.join(name).display());
        replace(&web.join(name), &copy.join(name))?;
    }
    // Written last, so that an installation that was interrupted is repeated.
    let installed = copy.join("node_modules/.installed-lock.json");
    let lock = fs::read(copy.join(LOCK_FILE))?;
    if fs::read(&installed).ok().as_ref() != Some(&lock) {
        npm(&copy, &["ci", "--omit=dev", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund"])?;
        fs::write(installed, lock)?;
    }
    npm(&copy, &["run", "build", "--", "--outDir=../dashboard", "--emptyOutDir"])
}

/// Copies a file or a folder. `fs::copy` would carry over a read-only mode, and fail the next time.
fn replace(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::write(to, fs::read(from)?);
    }
    if to.exists() {
        fs::remove_dir_all(to)?;
    }
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        replace(&from.join(&name), &to.join(&name))?;
    }
    Ok(())
}

fn npm(folder: &Path, arguments: &[&str]) -> io::Result<()> {
    const NEEDS: &str = "It needs Node.js 20.19 or later, with npm on PATH (https://nodejs.org)";
    // Cargo reads this program's standard output as instructions.
    let status = Command::new("npm").args(arguments).current_dir(folder).stdout(io::stderr()).status();
    match status {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(io::Error::other(format!("`npm {}` ended with {status}. {NEEDS}.", arguments.join(" ")))),
        Err(error) => Err(io::Error::other(format!("npm does not start: {error}. {NEEDS}."))),
    }
}
