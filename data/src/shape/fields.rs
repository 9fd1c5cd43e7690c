//! A row's fields, found by name whatever its case and spacing, with a record of which were used.

use luthier_spec::Finding;
use serde_json::{Map, Value};

use super::BOOKKEEPING;
use crate::report::{invalid_row, quote};

pub struct Field {
    /// As the file spells it.
    pub name: String,
    pub key: String,
    pub value: Value,
    used: bool,
}

pub struct Fields(Vec<Field>);

/// "Customer Message " and "customer_message" are one name.
pub fn normalise(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    let key = words.collect::<Vec<_>>().join("_").to_lowercase();
    if key.is_empty() { name.trim().to_owned() } else { key }
}

pub fn is_filled(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.trim().is_empty(),
        Value::Array(items) => !items.is_empty(),
        _ => true,
    }
}

impl Field {
    fn new((name, value): (String, Value)) -> Self {
        Self { key: normalise(&name), name, value, used: false }
    }

    /// Tables give every row every column, so an empty field counts as absent.
    fn is_available(&self) -> bool {
        !self.used && is_filled(&self.value)
    }

    /// A column without a name is pandas' index only if it holds numbers.
    pub fn is_bookkeeping(&self) -> bool {
        let is_word = || self.value.as_str().is_some_and(|text| text.trim().parse::<u64>().is_err());
        BOOKKEEPING.contains(&&*self.key) && !(self.key.is_empty() && is_word())
    }

    fn wrong_type(&self, expected: &str) -> Finding {
        invalid_row("invalid_field", format!("{} is not {expected}", quote(&self.name)), "Correct the field")
    }
}

impl Fields {
    pub fn new(row: Vec<(String, Value)>) -> Result<Self, Finding> {
        let fields: Vec<Field> = row.into_iter().map(Field::new).collect();
        let mut keys: Vec<&str> = fields.iter().map(|field| &*field.key).filter(|key| !key.is_empty()).collect();
        keys.sort_unstable();
        if let Some(pair) = keys.windows(2).find(|pair| pair[0] == pair[1]) {
            let message = format!("Two fields are named {}", quote(pair[0]));
            return Err(Finding::error("duplicate_column", message, "Rename or remove one of them."));
        }
        Ok(Self(fields))
    }

    pub fn extend(&mut self, more: Map<String, Value>) {
        self.0.extend(more.into_iter().map(Field::new));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Field> {
        self.0.iter()
    }

    pub fn unused(&self) -> impl Iterator<Item = &Field> {
        self.iter().filter(|field| field.is_available())
    }

    /// Whether one of these fields holds something.
    pub fn has(&self, keys: &[&str]) -> bool {
        self.find(keys).is_some()
    }

    /// Whether one of these fields is there, even if empty.
    pub fn names(&self, keys: &[&str]) -> bool {
        self.iter().any(|field| keys.contains(&&*field.key))
    }

    /// Counts the field as used, and leaves it in place.
    pub fn read(&mut self, key: &str) -> Option<&Value> {
        let field = self.0.iter_mut().find(|field| field.key == key)?;
        field.used = true;
        Some(&field.value)
    }

    pub fn get_mut(&mut self, keys: &[&str]) -> Option<&mut Field> {
        self.find(keys).map(|index| &mut self.0[index])
    }

    pub fn take_text(&mut self, keys: &[&str]) -> Result<Option<String>, Finding> {
        let Some(field) = self.take(keys) else { return Ok(None) };
        match field.value.take() {
            Value::String(text) => Ok(Some(text)),
            scalar @ (Value::Number(_) | Value::Bool(_)) => Ok(Some(scalar.to_string())),
            _ => Err(field.wrong_type("text")),
        }
    }

    /// A list, or the JSON text of one, which is how a table's cell holds it.
    pub fn take_list(&mut self, keys: &[&str]) -> Result<Option<Vec<Value>>, Finding> {
        let Some(field) = self.take(keys) else { return Ok(None) };
        match field.value.take() {
            Value::Array(items) => Ok(Some(items)),
            Value::String(text) => serde_json::from_str(&text).map_err(|_| field.wrong_type("a JSON list")),
            _ => Err(field.wrong_type("a list")),
        }
    }

    pub fn take_if_list(&mut self, keys: &[&str]) -> Option<Vec<Value>> {
        self.find(keys).filter(|&index| self.0[index].value.is_array())?;
        self.take(keys)?.value.as_array_mut().map(std::mem::take)
    }

    pub fn take_if_object(&mut self, keys: &[&str]) -> Option<Map<String, Value>> {
        self.find(keys).filter(|&index| self.0[index].value.is_object())?;
        self.take(keys)?.value.as_object_mut().map(std::mem::take)
    }

    fn take(&mut self, keys: &[&str]) -> Option<&mut Field> {
        let field = self.get_mut(keys)?;
        field.used = true;
        Some(field)
    }

    fn find(&self, keys: &[&str]) -> Option<usize> {
        keys.iter().find_map(|key| self.iter().position(|field| field.key == *key && field.is_available()))
    }
}
