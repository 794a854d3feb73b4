from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwarden.budget import Quote, Spend, Unit
from loopwarden.budget.reservation import Account, Refusal, fit

# $1 of input, and a tenth of a cent for each output token.
QUOTE = Quote(Spend(Decimal(1), 500, 1), Decimal("0.001"), most=4000, whole=1024, least=256)


def account(spent=0, held=0, line=None, **options):
    return Account(
        "a", Unit.USD, Decimal(100), Decimal(spent), Decimal(held), line and Decimal(line), **options
    )


@pytest.mark.parametrize(
    ("standing", "expected"),
    [
        (account(), 4000),
        (account("97"), 2000),
        (account("98.744"), 256),
        (account("98.745"), "stop"),
        (account("92.976", line=95), 1024),
        (account("92.977", line=95), "escalate"),
        (account("99", line=95), "stop"),
        (account("10", held="89"), "held"),
        (account("10", held="84", line=95), "held"),
        (account("98", refills=True), "refill"),
        (account("100", refills=True), "refill"),
    ],
)
def test_the_output_cap_shrinks_to_fit_or_the_call_is_refused(standing, expected):
    answer = fit(QUOTE, [standing])
    assert (answer.why if isinstance(answer, Refusal) else answer) == expected


def test_the_tightest_cap_and_the_gravest_refusal_win():
    tokens = Account("t", Unit.TOKENS, Decimal(2000), Decimal(0), Decimal(0))
    assert fit(QUOTE, [account("97"), tokens]) == 1500
    assert fit(QUOTE, [account("10", held="89"), account("99"), tokens]).why == "stop"


def test_a_call_that_no_window_could_pay_for_stops_and_does_not_wait_for_ever():
    assert fit(Quote(Spend(Decimal(101))), [account(refills=True)]).why == "stop"


money = st.decimals(0, 100, places=5)


@given(
    money, money, st.decimals(0, 2, places=9), st.decimals(0, "0.01", places=9), st.sampled_from([None, 95])
)
def test_what_is_granted_always_fits(spent, held, fixed, rate, line):
    quote = Quote(Spend(fixed), rate, 4000, 1024, 256)
    answer = fit(quote, [account(spent, held, line)])
    if isinstance(answer, Refusal):
        assert spent + held + quote.at(1024).cost > (line or 100)
    else:
        assert 256 <= answer <= 4000
        assert not quote.at(answer).cost or spent + held + quote.at(answer).cost <= (line or 100)
