"""Rewrites older compilers' JSON, such as BMv2's own `simple_router.json`, in today's form."""

from softswitch.layout import NO_DEFAULT
from softswitch.translate.checks import Json

_ERRORS = {"NoError": 0, "PacketTooShort": 1, "ParserInvalidArgument": 6}  # as in core.p4
_IN_PLACE = {"add_to_field": "+", "subtract_from_field": "-"}


def modernize(config: Json) -> None:
    config.setdefault("__meta__", {"version": [2, 0]})
    config["errors"] = _ERRORS | dict(config.get("errors", []))
    actions = config["actions"]
    for action in actions:
        action["primitives"] = [_primitive(call) for call in action["primitives"]]
    ids = {action["name"]: action["id"] for action in actions}
    nothing = 1 + max((action["id"] for action in actions), default=0)
    actions.append({"name": NO_DEFAULT, "id": nothing, "runtime_data": [], "primitives": []})
    for pipeline in config["pipelines"]:
        for table in pipeline["tables"]:
            if "action_ids" not in table:
                table["action_ids"] = [ids[name] for name in table["actions"]]
            if "default_entry" not in table:
                table["action_ids"].append(nothing)
                table["default_entry"] = {"action_id": nothing}


def _primitive(call: Json) -> Json:
    match call["op"], call["parameters"]:
        case "modify_field", [target, source]:
            return {"op": "assign", "parameters": [target, source]}
        case name, [target, source] if name in _IN_PLACE:
            result = {"op": _IN_PLACE[name], "left": target, "right": source}
            return {"op": "assign", "parameters": [target, result]}
    return call
