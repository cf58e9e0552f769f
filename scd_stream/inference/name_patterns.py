"""Regular expressions for conventional column names, in snake case."""

import re


def to_snake_case(name: str) -> str:
    """Convert `CustomerID` or `customer id` to `customer_id`."""
    separated = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return "_".join(re.findall(r"[^\W_]+", separated.lower()))


def matches_name(pattern: str, name: str) -> bool:
    """Match the snake case form of `name`. Each underscore in `pattern` is optional."""
    return bool(re.fullmatch(pattern.replace("_", "_?"), to_snake_case(name)))


def select_names(pattern: str, names: list[str]) -> list[str]:
    return [name for name in names if matches_name(pattern, name)]


# Optional affixes of metadata column names, as in dw_start_date.
_PREFIX = r"((scd|scd2|row|rec|record|dw|dwh|dbt|etl|sys|version)_)?"
_SUFFIX = r"(_(date|dt|time|datetime|timestamp|ts|at|on|utc))*"
VALID_FROM = rf"{_PREFIX}((valid|effective|eff|active|date)_(from|start|begin)|effective|eff|start|begin|from){_SUFFIX}"
VALID_TO = (
    rf"{_PREFIX}((valid|effective|eff|active|date)_(to|until|end|thru)|expiration|expiry|expired?|exp|end|to){_SUFFIX}"
)
PLAIN_DATE = rf"(start|begin|from|effective|eff){_SUFFIX}"
"""Ambiguous names: they may hold a business date, such as a contract's start, instead of a row's validity."""
CURRENT = rf"{_PREFIX}(is_)?(current|curr|latest)(_(row|record|version))?(_(flag|flg|ind|indicator))?"
ACTIVE = rf"{_PREFIX}((is_)?active(_(flag|flg|ind))?|status)"
INFERRED = rf"{_PREFIX}(is_)?inferred(_member)?(_(flag|flg|ind|indicator))?"
VERSION = rf"{_PREFIX}version(_(number|no|num))?"
SURROGATE = r"surrogate_(key|id)|(.*_)?(sk|skey|sid|wid)|sk_.*|dim_.*(id|key)|.*dim_(id|key)"
KEY = r".*key"
NATURAL = r".*(alternate|alt|business|natural|source)_(key|id)|(.*_)?(bk|nk)"
IDENTIFIER = r".*(id|key|code|number|sku)|.*[^a-z](no|nr|num)"
CONTACT_CODE = r".*(zip|postal|post|area)_code|(.*[^a-z])?(zip|plz|tel|fax|mobile)|.*phone.*"
"""Digits that may start with a zero, and that identify no member."""
INTEGER_COLUMN = rf"{IDENTIFIER}|{CONTACT_CODE}|.*(count|qty|quantity|year|stock|points|size|version|days)"
MEASURE = r"(.*[^a-z])?(price|amount|cost|total|balance|salary|rate|fee|tax|discount|revenue|credit|weight)([^a-z].*)?"
LIST = r"(.*[^a-z])?(list|ids|tags|codes|keys|sizes|numbers|values|items|groups|roles|categories|options)"
EVENT_ID = r"(event|message|msg|change|row|batch|transaction|tx|txn)_(id|key|number)"
CHANGED_AT = (
    rf"at|ts|timestamp|time|(last_)?(updated?|modified|changed?|event|commit|op){_SUFFIX}|date_(modified|updated)"
)
SEQUENCE = r"lsn|seq|sequence(_(number|num|no))?"
OPERATION = r"(cdc_)?(op|operation|action)|(change|event|op)_type"
DELETED = r"(is_)?deleted"
DATE_COLUMN = r".*(date|day|dob)|.*[^a-z]on|date.*|born|joined"
TIMESTAMP_COLUMN = r"(.*[^a-z])?(at|ts)|.*(time|timestamp|date|updated|modified|created)"
