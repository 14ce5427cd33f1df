//! An identity's `allowedNamespaces`, decided as Cluster API's `IsClusterNamespaceAllowed` decides it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::base::text::from_value;
use crate::inventory::check_key_and_value;

pub type Labels = BTreeMap<String, String>;

/// The API server gives every Namespace this label.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Unknown fields are errors, because a misspelt one would leave an empty object, and that allows every namespace.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Allowed {
    list: Option<Vec<String>>,
    /// It is parsed only when it is needed, because an invalid selector leaves the list in force.
    selector: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Selector {
    match_labels: Option<Labels>,
    match_expressions: Option<Vec<Expression>>,
}

/// One condition of a selector.
#[derive(Deserialize)]
struct Expression {
    key: String,
    operator: String,
    values: Option<Vec<String>>,
}

/// `labels` are those of the Namespace called `name`, if we have it. An error says why it is not allowed.
pub fn check(allowed: Value, name: &str, labels: Option<&Labels>) -> Result<()> {
    ensure!(!allowed.is_null(), "spec.allowedNamespaces is absent, which allows no namespace");
    const SHAPE: &str = "spec.allowedNamespaces may have only the fields list and selector";
    ensure!(allowed.is_object(), SHAPE);
    let Allowed { list, selector } = from_value(allowed).context(SHAPE)?;
    if (list.is_none() && selector.is_none()) || list.iter().flatten().any(|listed| listed == name) {
        return Ok(());
    }
    check_selected(selector, name, labels).context("it is not in spec.allowedNamespaces.list")
}

fn check_selected(selector: Option<Value>, name: &str, labels: Option<&Labels>) -> Result<()> {
    let conditions = selector.map_or(Ok(Vec::new()), conditions_of).context("the selector is invalid")?;
    ensure!(!conditions.is_empty(), "an absent or empty selector selects nothing");
    let labels = labels.context("the selector needs its Namespace, which is not in the file")?;
    for Expression { key, operator, values } in conditions {
        let label = if key == NAME_LABEL { Some(name) } else { labels.get(&key).map(String::as_str) };
        let values = values.unwrap_or_default();
        let is_present = label.is_some_and(|label| values.is_empty() || values.iter().any(|value| value == label));
        let is_negated = matches!(operator.as_str(), "NotIn" | "DoesNotExist");
        ensure!(is_present != is_negated, "it fails the selector's condition on the label {key}");
    }
    Ok(())
}

fn conditions_of(selector: Value) -> Result<Vec<Expression>> {
    let Selector { match_labels, match_expressions } = from_value(selector)?;
    let as_expression = |(key, value)| Expression { key, operator: "In".to_owned(), values: Some(vec![value]) };
    let mut conditions: Vec<_> = match_labels.unwrap_or_default().into_iter().map(as_expression).collect();
    conditions.extend(match_expressions.unwrap_or_default());
    for Expression { key, operator, values } in &conditions {
        let values = values.as_deref().unwrap_or_default();
        match operator.as_str() {
            "In" | "NotIn" => ensure!(!values.is_empty(), "{operator} takes values"),
            "Exists" | "DoesNotExist" => ensure!(values.is_empty(), "{operator} takes no values"),
            _ => bail!("{operator:?} is not one of In, NotIn, Exists, DoesNotExist"),
        }
        for value in values.iter().map(String::as_str).chain([""]) {
            check_key_and_value(key, value).with_context(|| format!("the label {key:?}"))?;
        }
    }
    Ok(conditions)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// For the namespace `team`, which has the label `env=prod`.
    fn allows(allowed: Value) -> bool {
        check(allowed, "team", Some(&[("env".to_owned(), "prod".to_owned())].into())).is_ok()
    }

    fn expression(key: &str, operator: &str, values: &[&str]) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
    }

    #[test]
    fn absent_allows_nothing() {
        assert!(!allows(Value::Null));
    }

    #[test]
    fn empty_allows_everything() {
        assert!(allows(json!({})) && allows(json!({"list": null, "selector": null})));
    }

    #[test]
    fn an_empty_list_allows_nothing() {
        assert!(!allows(json!({"list": []})));
    }

    #[test]
    fn an_empty_selector_allows_nothing() {
        assert!(!allows(json!({"selector": {}})));
        assert!(!allows(json!({"selector": {"matchLabels": {}, "matchExpressions": []}})));
    }

    #[test]
    fn a_list_allows_its_names() {
        for selector in [Value::Null, json!({})] {
            assert!(allows(json!({"list": ["other", "team"], "selector": selector})));
            assert!(!allows(json!({"list": ["other", "Team"], "selector": selector})));
        }
    }

    #[test]
    fn a_list_and_a_selector_allow_their_union() {
        let both = |name, env| allows(json!({"list": [name], "selector": {"matchLabels": {"env": env}}}));
        assert!(both("team", "dev") && both("other", "prod") && !both("other", "dev"));
    }

    #[test]
    fn each_operator_selects_as_in_kubernetes() {
        for (key, operator, values, selected) in [
            ("env", "In", &["dev", "prod"][..], true),
            ("env", "In", &["dev"], false),
            ("tier", "In", &[""], false),
            ("env", "NotIn", &["dev"], true),
            ("env", "NotIn", &["prod"], false),
            ("tier", "NotIn", &["prod"], true),
            ("env", "Exists", &[], true),
            ("tier", "Exists", &[], false),
            ("env", "DoesNotExist", &[], false),
            ("tier", "DoesNotExist", &[], true),
            (NAME_LABEL, "In", &["team"], true),
            (NAME_LABEL, "NotIn", &["team"], false),
        ] {
            assert_eq!(allows(json!({"selector": expression(key, operator, values)})), selected, "{key} {operator}");
        }
    }

    #[test]
    fn all_of_a_selectors_conditions_must_hold() {
        for (env, operator, selected) in
            [("prod", "Exists", true), ("dev", "Exists", false), ("prod", "DoesNotExist", false)]
        {
            let mut selector = expression("env", operator, &[]);
            selector["matchLabels"] = json!({"env": env});
            assert_eq!(allows(json!({"selector": selector})), selected);
        }
    }

    #[test]
    fn an_invalid_selector_leaves_only_the_list() {
        for selector in [
            expression("env", "Equals", &["prod"]),
            expression("env", "In", &[]),
            expression("tier", "NotIn", &[]),
            expression("env", "Exists", &["prod"]),
            expression("not a key", "DoesNotExist", &[]),
            expression("Example.com/a", "DoesNotExist", &[]),
            expression("env", "NotIn", &["not a value"]),
            json!({"matchLabels": {"env": "prod"}, "matchExpression": []}),
        ] {
            assert!(!allows(json!({"selector": selector})), "{selector}");
            assert!(allows(json!({"list": ["team"], "selector": selector})), "{selector}");
        }
    }

    #[test]
    fn without_the_namespace_only_the_list_counts() {
        let selector = expression("tier", "DoesNotExist", &[]);
        assert!(check(json!({"selector": selector}), "team", None).is_err());
        assert!(check(json!({"list": ["team"], "selector": selector}), "team", None).is_ok());
    }

    #[test]
    fn a_misspelt_rule_is_not_an_empty_one() {
        for allowed in
            [json!({"lists": ["other"]}), json!(["other"]), json!([]), json!("team"), json!({"list": "team"})]
        {
            assert!(!allows(allowed.clone()), "{allowed}");
        }
    }
}
