//! Finds the tensors in a file written by `torch.save`: a zip, or the older run of pickles.

use std::collections::HashMap;
use std::io::{BufReader, Error, Read, Result, Seek, SeekFrom};

use safetensors::Dtype;

use super::pickle::{Id, Object, Pickle, number};
use super::tensors::{Entry, LARGEST_HEADER};

/// A tensor whose `entry.offset` still counts from the start of its storage.
struct View<'a> {
    name: &'a str,
    storage: &'a str,
    entry: Entry,
}

/// Where a storage's bytes start in the file, and how many there are.
type Storages = HashMap<String, (u64, u64)>;

pub fn contents(file: impl Read + Seek) -> Result<Vec<(String, Entry)>> {
    let mut file = BufReader::new(file);
    let is_zip = number(&mut file, 2)? == u64::from(u16::from_le_bytes(*b"PK"));
    file.rewind()?;
    let ((pickle, root), storages) = if is_zip { read_zip(file)? } else { read_legacy(file)? };
    let locate = |View { name, storage, mut entry }: View<'_>| {
        let &(start, length) = storages.get(storage)?;
        let element = entry.dtype.bitsize() as u64 / 8;
        let bytes = entry.shape.iter().try_fold(element, |bytes, &size| bytes.checked_mul(size as u64))?;
        (entry.offset.checked_add(bytes)? <= length).then_some(())?;
        entry.offset = entry.offset.checked_add(start)?;
        Some((name.to_owned(), entry))
    };
    let entries: Option<_> = views(&pickle, root).map(locate).collect();
    entries.ok_or_else(|| Error::other("a tensor lies outside its storage"))
}

fn read_zip(file: impl Read + Seek) -> Result<((Pickle, Id), Storages)> {
    let mut archive = zip::ZipArchive::new(file)?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index)?;
        if member.compression() != zip::CompressionMethod::Stored {
            return Err(Error::other("it is compressed, which torch.save never does"));
        }
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        if name.ends_with("/data.pkl") && pickle.is_none() {
            pickle = Some(Pickle::read(&mut BufReader::new(member.take(LARGEST_HEADER)))?);
        } else if let (Some((_, key)), Some(start)) = (name.rsplit_once("/data/"), member.data_start()) {
            storages.insert(key.to_owned(), (start, member.size()));
        }
    }
    Ok((pickle.ok_or_else(|| Error::other("it holds no data.pkl"))?, storages))
}

/// Five pickles (a magic number, a version, system facts, the tensors and the storages' keys),
/// then each storage as an element count and its elements.
fn read_legacy(mut file: BufReader<impl Read + Seek>) -> Result<((Pickle, Id), Storages)> {
    let mut header = (&mut file).take(LARGEST_HEADER);
    for _ in 0..3 {
        Pickle::read(&mut header)?;
    }
    let (pickle, root) = Pickle::read(&mut header)?;
    let (keys, list) = Pickle::read(&mut header)?;
    let dtypes: HashMap<_, _> = views(&pickle, root).map(|view| (view.storage, view.entry.dtype)).collect();
    let mut storages = Storages::new();
    for &key in items(&keys, list).unwrap_or_default() {
        let Some((key, dtype)) = text(&keys, key).and_then(|key| dtypes.get_key_value(key)) else {
            return Err(Error::other("it holds more than a dictionary of tensors"));
        };
        let length = number(&mut file, 8)?.saturating_mul(dtype.bitsize() as u64 / 8);
        let start = file.stream_position()?;
        file.seek(SeekFrom::Start(start.saturating_add(length)))?;
        storages.insert((*key).to_owned(), (start, length));
    }
    Ok(((pickle, root), storages))
}

fn views(pickle: &Pickle, root: Id) -> impl Iterator<Item = View<'_>> {
    let (pairs, _) = items(pickle, root).unwrap_or_default().as_chunks();
    pairs.iter().filter_map(|&[name, tensor]| view(pickle, text(pickle, name)?, tensor))
}

/// Reads `_rebuild_tensor_v2(("storage", type, key, ...), offset, shape, strides, ...)`.
fn view<'a>(pickle: &'a Pickle, name: &'a str, tensor: Id) -> Option<View<'a>> {
    let (mut function, mut arguments) = call(pickle, tensor)?;
    if function == "_rebuild_parameter" {
        (function, arguments) = call(pickle, *arguments.first()?)?;
    }
    let ("_rebuild_tensor_v2", &[storage, offset, shape, strides, ..]) = (function, arguments) else {
        return None;
    };
    let &[_, class, key, ..] = items(pickle, storage)? else { return None };
    let dtype = match text(pickle, class)? {
        "FloatStorage" => Dtype::F32,
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::BF16,
        "DoubleStorage" => Dtype::F64,
        "LongStorage" => Dtype::I64,
        "IntStorage" => Dtype::I32,
        "ByteStorage" | "BoolStorage" | "CharStorage" => Dtype::U8,
        _ => return None,
    };
    let sizes = |id| -> Option<Vec<usize>> {
        let items = items(pickle, id).filter(|items| items.len() <= 8)?;
        items.iter().map(|&item| size(pickle, item)).collect()
    };
    let (shape, strides) = (sizes(shape)?, sizes(strides)?);
    let transposed = match (shape.as_slice(), strides.as_slice()) {
        ([_], [1]) => false,
        (&[_, columns], &[stride, 1]) if stride == columns => false,
        (&[rows, _], &[1, stride]) if stride == rows => true,
        ([_] | [_, _], _) => return None,
        // GPT-2 reads no tensor of another rank.
        _ => false,
    };
    let offset = (size(pickle, offset)? as u64).checked_mul(dtype.bitsize() as u64 / 8)?;
    Some(View { name, storage: text(pickle, key)?, entry: Entry { dtype, shape, offset, transposed } })
}

fn call(pickle: &Pickle, id: Id) -> Option<(&str, &[Id])> {
    let &Object::Call(function, arguments) = pickle.get(id) else { return None };
    Some((text(pickle, function)?, items(pickle, arguments)?))
}

fn items(pickle: &Pickle, id: Id) -> Option<&[Id]> {
    let Object::Items(items) = pickle.get(id) else { return None };
    Some(items)
}

/// A name or key. A long one is neither, and would be copied once for each mention.
fn text(pickle: &Pickle, id: Id) -> Option<&str> {
    let (Object::Text(text) | Object::Global(text)) = pickle.get(id) else { return None };
    (text.len() <= 200).then_some(text)
}

fn size(pickle: &Pickle, id: Id) -> Option<usize> {
    let &Object::Int(size) = pickle.get(id) else { return None };
    size.try_into().ok()
}
