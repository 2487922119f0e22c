"""The ingress and egress controls: tables and conditions, joined by gotos."""

from dataclasses import replace

from softswitch.errors import ProgramError
from softswitch.layout import Action, Call, Entry, Key, Match, Table, ones, word_count
from softswitch.translate import checks
from softswitch.translate.actions import action_body
from softswitch.translate.checks import Json, bit_width, hexadecimal, integer, quote, refuse
from softswitch.translate.expressions import Expressions
from softswitch.translate.storage import Storage

KINDS = {kind: kind for kind in ("exact", "lpm", "ternary", "range")} | {"optional": "ternary"}
MAX_BUCKETS = 1 << 16


class Controls:
    def __init__(self, storage: Storage, config: Json) -> None:
        self._storage = storage
        self._actions = {action["id"]: action for action in config["actions"]}
        self.tables: dict[str, Table] = {}

    def body(self, pipeline: Json) -> list[str]:
        for profile in pipeline.get("action_profiles", []):
            refuse(f"action profiles and selectors ({quote(profile['name'])})")
        if pipeline.get("action_calls"):
            refuse("action_calls")
        tables = {table["name"]: table for table in pipeline["tables"]}
        tests = {test["name"]: test for test in pipeline["conditionals"]}
        successors = {name: [t["true_next"], t["false_next"]] for name, t in tests.items()}
        successors |= {
            name: [*table["next_tables"].values(), table.get("base_default_next")]
            for name, table in tables.items()
        }
        order = checks.in_order(successors, "a control")
        jumps: dict[str | None, str] = {name: f"goto node{i};" for i, name in enumerate(order)}
        jumps[None] = "return;"

        lines = [jumps[pipeline["init_table"]]]
        for number, name in enumerate(order):
            lines.append(f"node{number}: __attribute__((unused));")
            if name in tables:
                lines += ["{", *self._apply(tables[name], jumps), "}"]
            else:
                test = tests[name]
                condition = Expressions(self._storage).condition(test["expression"])
                self._storage.charge(len(condition))
                lines += [f"if ({condition}) {jumps[test['true_next']]}", jumps[test["false_next"]]]
        return lines

    def _apply(self, node: Json, jumps: dict[str | None, str]) -> list[str]:
        table = self._describe(node)
        lines = ["const uint64_t *call = NULL;", *self._lookup(node, table)]
        self._storage.charge(sum(map(len, lines)))
        lines.append("__attribute__((unused)) bool hit = call;")
        if not table.default_is_const:
            lines.append(f"if (!call) call = tables[{table.number}].default_call;")
        lines += [f"if (!call) call = {self._call(table, table.default)};", "switch (call[0]) {"]

        after, otherwise = node["next_tables"], node.get("base_default_next")
        for position, action in enumerate(table.actions):
            definition = self._actions[node["action_ids"][position]]
            label = f"table{table.number}_{position}"
            lines.append(f"case {position}:")
            lines += action_body(self._storage, definition, action.widths, label)
            if "__HIT__" in after or "__MISS__" in after:
                lines.append(f"if (hit) {jumps[after.get('__HIT__', otherwise)]}")
                lines.append(jumps[after.get("__MISS__", otherwise)])
            else:
                lines.append(jumps[after.get(action.name, otherwise)])
            self._storage.charge(64)
        return [*lines, "}", "return;"]

    def _call(self, table: Table, call: Call) -> str:
        return self._storage.constant("uint64_t", table.call_words(call))

    def _lookup(self, node: Json, table: Table) -> list[str]:
        if not table.keys or table.const_entries == ():
            return []
        words = []
        for key in node["key"]:
            field = self._storage.field(key["target"])
            mask = hexadecimal(key.get("mask") or hex(ones(field.width)), field.width, "a mask")
            for shift in range(0, field.width, 64):
                code = field.get()
                if field.width > 64:
                    end = (field.width - shift) // 8
                    code = f"load({code} + {max(end - 8, 0)}, {min(end, 8)})"
                words.append(f"{code} & {mask >> shift & ones(64):#x}u")
        lines = [f"const uint64_t key[] = {{{', '.join(words)}}};"]
        if table.const_entries is None:
            number = table.number
            return [*lines, f"call = table_lookup(&tables[{number}], shapes[{number}], key);"]
        for entry in table.const_entries:
            bounds = [f"{word:#x}u" for word in table.match_words(entry.matches)]
            rows = ", ".join(
                f"{{{', '.join(bounds[i : i + 3])}}}" for i in range(0, len(bounds), 3)
            )
            test = f"key_matches((const struct match[]){{{rows}}}, key, {len(words)}, 0)"
            lines.append(f"if (!call && {test}) call = {self._call(table, entry.call)};")
        return lines

    def _describe(self, node: Json) -> Table:
        name = quote(node["name"])
        if node["type"] != "simple":
            refuse(f"action profiles and selectors (table {name})")
        if node.get("support_timeout"):
            refuse(f"idle timeouts (table {name})")
        if node["name"] in self.tables:
            raise ProgramError(f"two tables are named {name}")
        integer(len(self.tables) + 1, 1, checks.MAX_TABLES, "the number of tables")

        keys = tuple(self._key(key, name) for key in node["key"])
        if sum(word_count(key.width) for key in keys) > checks.MAX_KEY_WORDS:
            refuse(f"keys of more than {checks.MAX_KEY_WORDS} 64-bit words (table {name})")
        actions = tuple(self._action(self._actions[number]) for number in node["action_ids"])
        default = node["default_entry"]
        table = Table(
            name=node["name"],
            number=len(self.tables),
            size=integer(node["max_size"], 0, checks.MAX_TABLE_SIZE, f"the size of table {name}"),
            keys=keys,
            actions=actions,
            default=_read_call(node, actions, default),
            default_is_const=bool(default.get("action_const")),
            const_entries=None,
        )
        if "entries" in node:
            table = replace(table, const_entries=_read_entries(node, table))
        self.tables[table.name] = table
        return table

    def _key(self, key: Json, table: str) -> Key:
        if key["match_type"] not in KINDS:
            refuse(f"the match kind {quote(key['match_type'])} (table {table})")
        found = Key(KINDS[key["match_type"]], self._storage.field(key["target"]).width)
        if found.kind == "range" and found.width > 64:
            refuse(f"range matches wider than 64 bits (table {table})")
        return found

    @staticmethod
    def _action(action: Json) -> Action:
        what = f"a parameter of {quote(action['name'])}"
        widths = (bit_width(parameter["bitwidth"], what) for parameter in action["runtime_data"])
        return Action(action["name"], tuple(widths))


def shape(table: Table) -> str:
    """The table's `struct table_shape`."""
    exact = [key.kind == "exact" for key in table.keys for _ in range(word_count(key.width))]
    bitmap = sum(flag << i for i, flag in enumerate(exact))
    hashed = bitmap and table.const_entries is None
    buckets = min(1 << table.size.bit_length(), MAX_BUCKETS) if hashed else 1
    return f"{{{len(exact)}, {bitmap:#x}, {buckets}}}"


def _read_call(node: Json, actions: tuple[Action, ...], call: Json) -> Call:
    position = list(node["action_ids"]).index(call["action_id"])
    arguments = zip(call.get("action_data", []), actions[position].widths, strict=True)
    return Call(position, tuple(hexadecimal(*pair, "an action's argument") for pair in arguments))


def _read_entries(node: Json, table: Table) -> tuple[Entry, ...]:
    rows = node["entries"]
    if table.has_priorities:  # here the lowest number wins, in P4Runtime the highest
        rows = sorted(rows, key=lambda row: row["priority"])
    entries = []
    for position, row in enumerate(rows):
        matches = tuple(_read_match(*p) for p in zip(table.keys, row["match_key"], strict=True))
        call = _read_call(node, table.actions, row["action_entry"])
        entries.append(Entry(matches, table.rank(matches, len(rows) - position), call))
    return tuple(sorted(entries, key=lambda entry: -entry.rank))


def _read_match(key: Key, match: Json) -> Match:
    def number(name: str) -> int:
        return hexadecimal(match[name], key.width, "a constant entry's key")

    if key.kind == "range":
        if number("start") > number("end"):
            raise ProgramError("a constant entry's range ends before it starts")
        return Match(ones(key.width), number("start"), number("end"))
    if key.kind == "lpm":
        return key.prefix(number("key"), integer(match["prefix_length"], 0, key.width, "a prefix"))
    mask = number("mask") if key.kind == "ternary" else ones(key.width)
    return Match(mask, number("key") & mask, number("key") & mask)
