"""Writes a statement into the log, with a question mark for each value.

Some drivers get their values inside the statement, and an author's SQL may hold anything. So values are found in the
text. A string that never ends hides the rest of the statement.
"""

from __future__ import annotations

import logging
import re

from airflow_incload.engines.sql_syntax import OPENING, Syntax

sql_log = logging.getLogger("airflow_incload.sql")
sql_log.setLevel(logging.INFO)

_LONGEST = 4000
_NUMBER = r"(?<![\w$])\d[\w.]*"
_NESTED_COMMENT = r"(?P<nested>(?s:/\*(?:(?!\*/).)*?/\*.*))"
"""Dialects differ on where a comment with another in it ends, so it hides the rest of the statement too."""
_NEVER_ENDS = rf"(?s:(?:{OPENING}).*)"


def without_values(sql: str, syntax: Syntax) -> str:
    def hidden(found: re.Match[str]) -> str:
        if found["nested"] or found["line_comment"] or found["block_comment"]:
            return " "
        return found["quoted_name"] or "?"

    text = re.sub(f"{_NESTED_COMMENT}|{syntax.opaque}|{_NEVER_ENDS}|{_NUMBER}", hidden, sql)
    text = " ".join(text.split())
    text = re.sub(r"(\?|%s)(?:, ?\1){3,}", r"\1, ...", text)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} ..."
