//! Google's `fields` parameter, so that a field that the server forgets to ask for is missed.

use crate::support::Value;

/// The part of `value` that a mask such as `a,b/c,d(e,f/g)` names.
pub fn select(value: &Value, mask: &str) -> Value {
    if let Some(items) = value.as_array() {
        return items.iter().map(|item| select(item, mask)).collect();
    }
    let mut depth = 0;
    let selectors = mask.split(|character| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        character == ',' && depth == 0
    });
    let selected = selectors.filter_map(|selector| {
        let (name, rest) = selector.split_at(selector.find(['/', '(']).unwrap_or(selector.len()));
        let field = value.get(name)?;
        Some(match rest.split_at_checked(1) {
            None => (name, field.clone()),
            Some(("/", inner)) => (name, select(field, inner)),
            Some((_, inner)) => (name, select(field, inner.strip_suffix(')').unwrap())),
        })
    });
    selected.collect()
}
