"""Made-up tables with planted ties, and the columns of each."""

import numpy as np
import pandas as pd


def churn(count=2000, seed=0):
    random = np.random.default_rng(seed)
    internet = random.choice(["DSL", "Fiber", "No"], count)
    city = random.integers(30, size=count)
    frame = pd.DataFrame(
        {
            "customer_id": np.arange(count),
            "age": random.integers(18, 85, count),
            "months": random.integers(0, 73, count),
            "price": random.uniform(20, 110, count).round(2),
            "internet": internet,
            "city": [f"c{k}" for k in city],
            "region": [f"r{k % 6}" for k in city],
            "country": [f"k{k % 2}" for k in city],
        }
    )
    for name in ("streaming", "backup"):
        frame[name] = np.where(internet == "No", "No internet", random.choice(["Yes", "No"], count))
    frame["total"] = (frame["months"] * frame["price"] * random.normal(1, 0.03, count)).round(2)
    bands = pd.cut(frame["age"], [0, 30, 45, 65, 200], labels=["young", "mid", "older", "senior"])
    return frame.assign(age_group=bands.astype(str))


def credit(count=2000, seed=0):
    random = np.random.default_rng(seed)
    age, income = random.integers(20, 70, count), random.lognormal(10.8, 0.5, count).round()
    debt, has_loan = (income * random.beta(2, 5, count)).round(), random.integers(2, size=count)
    height, weight = random.normal(1.7, 0.1, count).round(2), random.normal(75, 12, count).round(1)
    return pd.DataFrame(
        {
            "age": age,
            "employed": ((age - 17) * random.random(count)).astype(int),
            "income": income,
            "rank": -np.log(income),
            "debt": debt,
            "ratio": (debt / income).round(2),
            "has_loan": has_loan,
            "amount": has_loan * random.lognormal(9, 1, count).round(),
            "height": height,
            "weight": weight,
            "bmi": (weight / height**2).round(1),
        }
    )


def orders(count=2000, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "quantity": random.integers(1, 12, count),
            "price": random.lognormal(3, 0.8, count).round(2),
            "discount": random.choice([0, 0.05, 0.1, 0.2], count),
            "shipping": random.choice([0, 4.99, 9.99], count),
            "voucher": random.uniform(0, 5, count).round(2),
            "celsius": random.normal(15, 8, count).round(1),
            "ordered": pd.to_datetime(random.integers(19_000, 19_900, count), unit="D"),
        }
    )
    frame["goods"] = (frame["quantity"] * frame["price"] * (1 - frame["discount"])).round(2)
    frame["total"] = frame["goods"] + frame["shipping"] - frame["voucher"]
    frame["fahrenheit"] = (1.8 * frame["celsius"] + 32).round()
    frame["shipped"] = frame["ordered"] + pd.to_timedelta(random.integers(400_000, size=count), "s")
    return frame


PLANTED = {
    churn: [
        "months price total",
        "city region",
        "region country",
        "age age_group",
        "internet streaming",
        "internet backup",
    ],
    credit: [
        "employed age",
        "income rank",
        "debt income ratio",
        "has_loan amount",
        "weight height bmi",
    ],
    orders: [
        "quantity price discount goods",
        "goods shipping voucher total",
        "celsius fahrenheit",
        "ordered shipped",
    ],
}


def dirtied(frame, seed=1):
    """With one cell in a thousand from another row, and three in a hundred missing."""
    random, frame = np.random.default_rng(seed), frame.copy()
    for name in frame:
        is_wrong = random.random(len(frame)) < 0.001
        frame.loc[is_wrong, name] = random.choice(frame[name].to_numpy(), is_wrong.sum())
        frame[name] = frame[name].where(random.random(len(frame)) > 0.03)
    return frame


def independent(count, seed):
    random, columns = np.random.default_rng(seed), {"id": np.arange(count)}
    for k in range(2):
        columns |= {
            f"normal{k}": random.normal(size=count),
            f"amount{k}": random.lognormal(5 * k, 1, count).round(2),
            f"count{k}": random.poisson(1 + 3 * k, count),
            f"flag{k}": random.random(count) < 0.2,
            f"level{k}": random.choice(list("abcde"), count),
            f"name{k}": random.integers(2 * count, size=count).astype(str),
            f"sparse{k}": (random.random(count) < 0.2) * random.exponential(99, count).round(),
            f"patchy{k}": np.where(random.random(count) < 0.4, np.nan, random.random(count)),
            f"constant{k}": np.ones(count),
            f"empty{k}": np.full(count, np.nan),
        }
    return pd.DataFrame(columns)


ADD_ONS = {"security": 5, "backup": 5, "tv": 10, "movies": 12}


def subscribers(count=3000, seed=0):
    """Eight are new, and have no total yet."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"tenure": random.integers(1, 73, count)})
    frame.loc[:7, "tenure"] = 0
    frame["phone"] = random.choice(["Yes", "No"], count, p=[0.8, 0.2])
    internet = random.choice(["DSL", "Fiber", "No"], count)
    frame["internet"] = np.where(frame["phone"] == "No", "DSL", internet)
    for name in ADD_ONS:
        chosen = random.choice(["Yes", "No"], count)
        frame[name] = np.where(frame["internet"] == "No", "No internet", chosen)
    frame["contract"] = random.choice(["month", "year"], count)
    frame["monthly"] = (list_price(frame) + random.uniform(-1, 1, count)).round(2)
    total = frame["tenure"] * frame["monthly"] * random.normal(1, 0.02, count)
    return frame.assign(total=total.round(2).where(frame["tenure"] > 0))


def list_price(frame):
    base = 20 * (frame["phone"] == "Yes") + frame["internet"].map({"DSL": 25, "Fiber": 50, "No": 0})
    return base + sum(price * (frame[name] == "Yes") for name, price in ADD_ONS.items())


def calendar(count=3000, seed=0):
    random = np.random.default_rng(seed)
    day, weekday = random.integers(360, size=count), random.integers(7, size=count)
    holiday = (random.random(count) < 0.06) & (weekday < 5)
    temp = random.uniform(0, 30, count)
    return pd.DataFrame(
        {
            "month": day // 30 + 1,
            "season": (day + 10) // 90 % 4 + 1,
            "weekday": weekday,
            "holiday": holiday,
            "working": (weekday < 5) & ~holiday,
            "temp": temp,
            "felt": 0.9 * temp + random.normal(1, 1, count),
        }
    )
