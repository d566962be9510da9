//! `pidcap export`

use std::{
    fs::{self, File},
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use pidcap_kafka::say;
use pidcap_service::key;

use super::{
    bundle, follow,
    receipt::{self, Receipt},
    source::Used,
    unsealed,
    written_behind::WrittenBehind,
};
use crate::{
    anonymize::Key,
    disk::{self, Hashed},
    query::Query,
    seal::{keys, manifest},
    search::{Search, SearchArgs},
    text::{counted, escape},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    search: SearchArgs,
    /// The file to write, with its receipt beside it; - for a pipe, without one
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
    /// Also make FILE.bundle, with all that a third party needs to check it, and hold its sources; implies --no-index
    #[arg(long)]
    bundle: bool,
    /// Go on as packets arrive, until stopped; from now, unless the query begins earlier
    #[arg(short, long, conflicts_with_all = ["bundle", "no_index"])]
    follow: bool,
    /// For sharing: replace addresses and names with pseudonyms from this key, and cut payloads; made if it is missing
    #[arg(long, alias = "anonymise", value_name = "KEYFILE", conflicts_with = "bundle")]
    anonymize: Option<PathBuf>,
    /// Who the receipt says made it [default: your login name]
    #[arg(long, value_name = "NAME")]
    operator: Option<String>,
    /// The Ed25519 key that signs the receipt; made if it is missing [default: ~/.local/state/pidcap/operator-key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Such as: host 192.0.2.1 and after 45m ago
    query: Vec<String>,
}

fn login_name() -> String {
    let uid = nix::unistd::getuid();
    let named = || nix::unistd::User::from_uid(uid).ok().flatten().map(|user| user.name);
    std::env::var("SUDO_USER").ok().filter(|_| uid.is_root()).or_else(named).unwrap_or_else(|| format!("uid {uid}"))
}

/// What is not a plain file gets the packets as they come.
fn open_stream(path: &Path) -> io::Result<Option<File>> {
    if path == "-" {
        return Ok(Some(io::stdout().as_fd().try_clone_to_owned()?.into()));
    }
    path.metadata().is_ok_and(|found| !found.is_file()).then(|| File::options().write(true).open(path)).transpose()
}

fn summary(sources: &[Used]) -> String {
    let packets: u64 = sources.iter().map(|source| source.packets).sum();
    let sealed = sources.iter().filter(|source| source.seal.is_some()).count();
    let files = counted(sources.len() as u64, "file");
    format!(
        "{} from {files}: {sealed} as sealed, {} not sealed yet",
        counted(packets, "packet"),
        sources.len() - sealed
    )
}

pub fn run(args: &Args) -> Result<()> {
    let (query, text) = args.search.query(&args.query)?;
    args.search.folder.existing()?;
    let mask = args.anonymize.as_deref().map(Key::read_or_make).transpose()?;
    let Some(mut stream) = open_stream(&args.write).with_context(|| unwritable(&args.write))? else {
        ensure!(!args.follow, "what never ends can have no receipt: give --follow the option -w -");
        return to_file(args, (&text, query), mask.as_ref());
    };
    ensure!(!stream.is_terminal(), "packets are not for a terminal: give -w a file, or add a pipe");
    ensure!(!args.bundle, "--bundle needs a file: give -w one");
    if args.follow {
        let search = follow::write((&text, query), &args.search, mask.as_ref(), &mut stream, &*crate::stop_signal()?)?;
        search.caveats().print();
        return Ok(());
    }
    let search = args.search.open(query)?;
    say!("pidcap: {}", summary(&super::write(&text, &search, mask.as_ref(), &mut stream)?));
    search.caveats().print();
    Ok(())
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {path:?} (give -w a file in a writable folder with room)")
}

/// Fails if an export from the archive `root` could not be written to `path`. Leaves `path` as it is.
pub fn check_output(path: &Path, root: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "{path:?} is a directory: give -w a file");
    if path == "-" {
        ensure!(!io::stdout().is_terminal(), "packets are not for a terminal: give -w a file, or add a pipe");
    } else if path.is_file() || !path.exists() {
        let (path, _) = destination(path, root)?;
        tempfile::tempfile_in(path.parent().unwrap_or(&path)).with_context(|| unwritable(&path))?;
    }
    Ok(())
}

/// The export at `path`, its receipt, and the receipt's signature.
pub fn list_output_files(path: &Path) -> [PathBuf; 3] {
    let receipt_path = path.with_added_extension(receipt::EXTENSION);
    let signature_path = manifest::signature_of(&receipt_path);
    [path.to_owned(), receipt_path, signature_path]
}

/// Its real path, and its name.
fn destination(path: &Path, root: &Path) -> Result<(PathBuf, String)> {
    let absolute = std::path::absolute(path)?;
    let in_folder = || {
        absolute.parent().unwrap_or(&absolute).canonicalize().map(|it| it.join(path.file_name().unwrap_or_default()))
    };
    let path = path.canonicalize().or_else(|_| in_folder()).with_context(|| unwritable(path))?;
    ensure!(!path.starts_with(root.canonicalize()?), "{path:?} is inside the archive: give -w a file elsewhere");
    let name = path.file_name().and_then(|name| name.to_str()).filter(|name| escape(name.as_bytes()) == *name);
    let name =
        name.context("a receipt cannot name that file: give -w a name without backslashes or control characters")?;
    Ok((path.clone(), name.to_owned()))
}

/// The file appears only once all its sources have passed their checks.
fn to_file(args: &Args, (text, query): (&str, Query), mask: Option<&Key>) -> Result<()> {
    let root = &args.search.folder.archive;
    let (path, name) = destination(&args.write, root)?;
    let [receipt_path, bundle_path] = [receipt::EXTENSION, bundle::EXTENSION].map(|it| path.with_added_extension(it));
    ensure!(!(args.bundle && bundle_path.exists()), "{bundle_path:?} exists: give -w another name");
    let key_path = args.key.clone().map_or_else(|| crate::own_state("operator-key", "--key"), Ok)?;
    let (key, operator) = (key::read_or_make(&key_path, "--key")?, args.operator.clone().unwrap_or_else(login_name));
    let mut options = args.search.read_options()?;
    if args.bundle && options.use_index {
        unsealed::wait_until_sealed(root, &query, &options)?;
        options.use_index = false;
    }
    let search = Search::open(root, query, &options)?;

    let new_file = tempfile::Builder::new().prefix(".pidcap-").tempfile_in(path.parent().unwrap_or(&path));
    let mut out = Hashed::new(WrittenBehind::new(new_file.with_context(|| unwritable(&path))?));
    let blame = |error| if disk::is_full(&error) { error.context(unwritable(&path)) } else { error };
    let sources = super::write(text, &search, mask, &mut out).map_err(blame)?;
    let (packets, sha256) = out.finish();
    let packets = packets.sync().with_context(|| unwritable(&path))?;
    let mut receipt = Receipt::new((text, &search), &operator, [name.clone(), sha256], sources);
    receipt.anonymized = mask.is_some();
    if args.bundle {
        receipt.holds = bundle::place_holds(root, &receipt.sources, &format!("{name}, exported by {operator}"))?;
    }
    let files = list_output_files(&path);
    let publish = || {
        // New files, since an earlier bundle may share the old ones.
        for (file, text) in files[1..].iter().zip(receipt.signed(&key)?) {
            disk::write_secret(file, text.as_bytes())?;
        }
        packets.persist(&path)?;
        let _a_drop_box_cannot_be_opened = disk::sync_parent(&path);
        let _the_folder_is_read_only =
            fs::write(key_path.with_added_extension("pub"), keys::public_text(key.public_key())?);
        args.bundle
            .then(|| {
                bundle::write(&bundle_path, &files, (root, &search.catalog.seals), key.public_key(), &receipt.sources)
            })
            .transpose()
    };
    publish().with_context(|| unwritable(&path))?;
    say!("pidcap: {}", summary(&receipt.sources));
    say!("pidcap: {receipt_path:?} is signed with {key_path:?} ({})", keys::fingerprint(key.public_key()));
    if receipt.anonymized {
        say!("pidcap: the receipt has the real query and host names: do not share it");
    }
    if args.bundle {
        say!("pidcap: the bundle is {bundle_path:?}; holds placed: {}", receipt.holds.len());
    }
    search.caveats().print();
    Ok(())
}
