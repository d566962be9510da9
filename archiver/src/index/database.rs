//! Opens the index's database. It has a rollback journal: a write-ahead log does not work on NFS, and its readers
//! must be able to write.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use pidcap_schemas::HostName;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, TransactionBehavior, types::Type};
use serde::de::DeserializeOwned;

use crate::{disk, seal::manifest::Link};

/// Raise it with any change to the tables, the pieces or the words. An index of another version is built again.
const VERSION: u32 = 1;
const LOCK_WAIT: Duration = Duration::from_secs(30);
/// The ids of one minute's rows.
const MINUTE_BITS: u32 = 28;

const TABLES: &str = "
    CREATE TABLE hosts (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE, head TEXT, expired TEXT DEFAULT '[]');
    CREATE TABLE stretches (host INTEGER, first_link INTEGER, last_link INTEGER, to_s INTEGER, stretch TEXT);
    CREATE INDEX stretches_by_time ON stretches (host, to_s);
    CREATE TABLE files (id INTEGER PRIMARY KEY, host INTEGER, link INTEGER, stem TEXT, run TEXT, clock_offset INTEGER,
        has_log INTEGER);
    CREATE INDEX files_by_link ON files (host, link);
    CREATE TABLE pieces (id INTEGER PRIMARY KEY, file INTEGER, actors BLOB, strands BLOB, positions BLOB);
    CREATE INDEX pieces_by_file ON pieces (file);
    CREATE VIRTUAL TABLE piece_words USING fts5 (words, content='', contentless_delete=1, detail=none, tokenize=ascii);
    CREATE VIRTUAL TABLE fact_words USING fts5 (words, content='', contentless_delete=1, detail=none, tokenize=ascii);
    CREATE TABLE tails (host TEXT, run TEXT, serial INTEGER, after_link INTEGER, tail TEXT, PRIMARY KEY (host, run));
    CREATE TABLE growth (serial INTEGER, actors BLOB, strands BLOB, positions BLOB, facts BLOB, log BLOB);
    CREATE INDEX growth_by_tail ON growth (serial);
    CREATE TRIGGER tail_ends AFTER DELETE ON tails BEGIN DELETE FROM growth WHERE serial = old.serial; END;";
/// Added without a new `VERSION`, so that an existing index stays usable.
const ADDED_TABLES: &str =
    "CREATE TABLE IF NOT EXISTS skipped (host INTEGER, first_link INTEGER, last_link INTEGER, links TEXT);";
const TABLE_NAMES: [&str; 9] =
    ["hosts", "stretches", "files", "pieces", "piece_words", "fact_words", "tails", "growth", "skipped"];

pub fn path(root: &Path) -> PathBuf {
    root.join(super::FOLDER).join("index.sqlite")
}

pub fn bytes(root: &Path) -> u64 {
    path(root).metadata().map_or(0, |file| file.len())
}

pub fn first_id(minute: u64) -> i64 {
    (minute << MINUTE_BITS) as i64
}

pub fn minute_of(id: i64) -> u64 {
    id as u64 >> MINUTE_BITS
}

/// Damage that pidcap finds and SQLite does not report as an error.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Corruption(String);

fn list_sqlite_errors(error: &anyhow::Error) -> impl Iterator<Item = &rusqlite::Error> {
    error.chain().filter_map(|cause| cause.downcast_ref())
}

pub fn is_damaged(error: &anyhow::Error) -> bool {
    use rusqlite::Error::{FromSqlConversionFailure, IntegralValueOutOfRange, InvalidColumnType, Utf8Error};
    let shows_damage = |cause: &rusqlite::Error| match cause {
        FromSqlConversionFailure(..) | IntegralValueOutOfRange(..) | InvalidColumnType(..) | Utf8Error(..) => true,
        other => matches!(other.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)),
    };
    error.is::<Corruption>() || list_sqlite_errors(error).any(shows_damage)
}

/// For fixed statements, which fail with `SQLITE_ERROR` or on a constraint only if the schema or the rows are wrong.
pub fn needs_rebuild(error: &anyhow::Error) -> bool {
    let shows_wrong_contents = |cause: &rusqlite::Error| {
        matches!(cause, rusqlite::Error::SqlInputError { .. })
            || matches!(cause.sqlite_error_code(), Some(ErrorCode::Unknown | ErrorCode::ConstraintViolation))
    };
    is_damaged(error) || list_sqlite_errors(error).any(shows_wrong_contents)
}

/// SQLite reads the missing end of a truncated last page as zeros, which the full-text index takes for no matches.
fn check_length(root: &Path, database: &Connection) -> Result<()> {
    let page_bytes: u32 = database.pragma_query_value(None, "page_size", |row| row.get(0))?;
    let file_bytes = bytes(root);
    let message = || format!("its {file_bytes} bytes are no multiple of its page size, {page_bytes}");
    ensure!(file_bytes.is_multiple_of(page_bytes.into()), Corruption(message()));
    Ok(())
}

/// Without the internal tables of the full-text indices, which depend on the version of SQLite.
fn read_schema(database: &Connection) -> Result<BTreeMap<String, Option<String>>> {
    let mut select =
        database.prepare("SELECT name, sql FROM sqlite_schema WHERE type <> 'table' OR name NOT GLOB '*_words_*'")?;
    Ok(select.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
}

/// Checks the schema, and reads every page. Each table has its own transaction, so that writers can get in between.
pub fn check_pages(root: &Path) -> Result<()> {
    let Some(database) = open_to_read(root)? else { return Ok(()) };
    let (schema, model) = (read_schema(&database)?, Connection::open_in_memory()?);
    model.execute_batch(TABLES)?;
    if schema.contains_key("skipped") {
        model.execute_batch(ADDED_TABLES)?;
    }
    ensure!(schema == read_schema(&model)?, Corruption(format!("its schema is not that of version {VERSION}")));
    for table in TABLE_NAMES.iter().filter(|table| schema.contains_key(**table)) {
        let verdict: String = database.query_row(&format!("PRAGMA integrity_check({table})"), [], |row| row.get(0))?;
        ensure!(verdict == "ok", Corruption(verdict));
    }
    Ok(())
}

/// Without SQLITE_OPEN_URI, so that a path is never more than a path.
fn open(root: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut database = Connection::open_with_flags(std::path::absolute(path(root))?, flags)?;
    database.busy_timeout(LOCK_WAIT)?;
    // The read lock excludes a writer that is extending the file.
    let reading = database.transaction()?;
    version(&reading)?;
    check_length(root, &reading)?;
    drop(reading);
    Ok(database)
}

fn version(database: &Connection) -> rusqlite::Result<u32> {
    database.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// None if there is no index of this version. SQLite opens a file that is not writable just to read it.
pub fn open_to_read(root: &Path) -> Result<Option<Connection>> {
    if !path(root).try_exists()? {
        return Ok(None);
    }
    let database = open(root)?;
    database.pragma_update(None, "query_only", true)?;
    Ok((version(&database)? == VERSION).then_some(database))
}

fn open_or_make(root: &Path, afresh: bool) -> Result<Connection> {
    // To close a file drops all the locks that the process has on it, so it is opened here only to make it.
    if !path(root).exists() {
        disk::make_for_archiver(root, &path(root))?;
    }
    let mut database = open(root)?;
    database.pragma_update(None, "secure_delete", "fast")?;
    database.pragma_update(None, "cache_size", -32 << 10)?;
    if afresh || version(&database)? != VERSION {
        database.pragma_update(None, "auto_vacuum", "incremental")?;
        let making = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if afresh || version(&making)? != VERSION {
            TABLE_NAMES.iter().try_for_each(|name| making.execute_batch(&format!("DROP TABLE IF EXISTS {name}")))?;
            making.execute_batch(TABLES)?;
            making.execute_batch(ADDED_TABLES)?;
            making.pragma_update(None, "user_version", VERSION)?;
        }
        making.commit()?;
    }
    database.execute_batch(ADDED_TABLES)?;
    Ok(database)
}

fn unwritable(root: &Path) -> String {
    format!("cannot write the index {:?}", path(root))
}

pub fn open_to_write(root: &Path) -> Result<Connection> {
    open_or_make(root, false).with_context(|| unwritable(root))
}

/// In place if it can be, since others may have it open.
pub fn empty(root: &Path) -> Result<()> {
    // Dropping tables from a damaged file could leave its free list or other tables damaged.
    let outcome = check_pages(root).and_then(|()| open_or_make(root, true)).or_else(|error| {
        ensure!(needs_rebuild(&error), error);
        fs::remove_dir_all(root.join(super::FOLDER))?;
        open_or_make(root, true)
    });
    outcome.map(drop).with_context(|| unwritable(root))
}

pub fn json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("our types have string keys")
}

pub fn host(row: &Row, column: usize) -> rusqlite::Result<HostName> {
    HostName::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

/// The last link that it has of each host.
pub fn heads(database: &Connection) -> Result<BTreeMap<HostName, Link>> {
    let mut select = database.prepare_cached("SELECT name, head FROM hosts")?;
    Ok(select.query_map([], |row| Ok((host(row, 0)?, json(row, 1)?)))?.collect::<Result<_, _>>()?)
}
