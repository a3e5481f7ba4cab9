"""Small lm-eval tasks that need no download. They are there to compare backends, not to rank models."""

import json

# The right choice comes first. About half are too hard for a small model, so that scores can move both ways.
QUESTIONS = """\
What is a candle mostly made of? | wax | glass | iron | salt
Which gas does a flame need? | oxygen | helium | argon | neon
What do bees make? | honey | milk | silk | paper
Which planet is closest to the Sun? | Mercury | Venus | Mars | Neptune
Which planet has the longest year? | Neptune | Jupiter | Saturn | Earth
How many legs has a spider? | eight | six | four | ten
How many sides has a hexagon? | six | five | seven | eight
What is 7 times 8? | 56 | 54 | 64 | 48
What is 91 minus 38? | 53 | 57 | 63 | 47
Which of these numbers is prime? | 29 | 21 | 27 | 33
What is the capital of Norway? | Oslo | Bergen | Stockholm | Tromsø
What is the capital of Australia? | Canberra | Sydney | Melbourne | Perth
What is the capital of Turkey? | Ankara | Istanbul | Izmir | Bursa
Which river flows through Cairo? | the Nile | the Congo | the Danube | the Tigris
Which ocean is the largest? | the Pacific | the Atlantic | the Indian | the Arctic
Which language is spoken in Brazil? | Portuguese | Spanish | French | Italian
Which metal is liquid at room temperature? | mercury | copper | lead | tin
What is bronze made of? | copper and tin | iron and carbon | gold and silver | lead and zinc
At what temperature does water freeze? | 0 °C | 10 °C | 32 °C | 100 °C
Which organ pumps blood? | the heart | the liver | the lung | the kidney
Which of these animals is a mammal? | a whale | a shark | a trout | an octopus
Which of these birds cannot fly? | the kiwi | the swift | the heron | the crow
What colour do blue and yellow paint make? | green | purple | orange | brown
Which month follows September? | October | August | November | December
How many minutes are in two hours? | 120 | 60 | 100 | 200
What is the opposite of scarce? | plentiful | rare | frightened | narrow
What is the plural of mouse? | mice | mouses | meese | mousen
Who wrote Hamlet? | William Shakespeare | Charles Dickens | Jane Austen | Leo Tolstoy
Which instrument has 88 keys? | the piano | the flute | the violin | the trumpet
Which keyword defines a function in Python? | def | fun | function | proc
How many bits are in a byte? | eight | four | sixteen | ten
What is the binary number 101 in decimal? | 5 | 3 | 6 | 101
What does the Japanese word 水 mean? | water | fire | tree | mountain
Which is heaviest? | a kilogram of feathers | a gram of gold | a pound of lead | an ounce of iron
If Ann is taller than Bo, who is shorter? | Bo | Ann | neither | both
What do you open a lock with? | a key | a spoon | a towel | a candle"""

SENTENCES = """\
The capital of France is | Paris
Monday, Tuesday, Wednesday, | Thursday
The opposite of hot is | cold
A week has seven | days
Water is made of hydrogen and | oxygen
She blew out the | candles
The author of Emma is | Jane Austen
One, two, three, four, | five
The largest planet is | Jupiter
A baby cat is called a | kitten
The chemical symbol for gold is | Au
He locked the door and pocketed the | key"""

TEXTS = [
    "The chandler rose before dawn to melt the tallow. She dipped each wick forty times, and hung the rods "
    "by the window so that every coat could harden before the next. By noon the shop smelled of mutton.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "The café in Tromsø opens at 7:30, even at −12 °C. Its sign says 欢迎 and welcome, beside a small 🕯.",
]


def rows(table):
    return [line.split(" | ") for line in table.splitlines()]


def write_tasks(folder):
    """Returns their names."""
    questions = [{"question": question, "choices": choices} for question, *choices in rows(QUESTIONS)]
    sentences = [{"start": start, "end": end} for start, end in rows(SENTENCES)]

    def task(name, documents, output_type, text, target, metrics, **more):
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(document) + "\n" for document in documents))
        config = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test",
            "output_type": output_type,
            "doc_to_text": text,
            "doc_to_target": target,
            "metric_list": [{"metric": metric} for metric in metrics.split()],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(config | more))  # JSON is YAML
        return name

    folder.mkdir(exist_ok=True)
    ask = "Question: {{question}}\nAnswer:"
    greedy = {"until": [".", ",", "\n"], "do_sample": False, "temperature": 0, "max_gen_toks": 16}
    return [
        task("choice", questions, "multiple_choice", ask, 0, "acc acc_norm", doc_to_choice="choices"),
        task("last_word", sentences, "loglikelihood", "{{start}}", " {{end}}", "acc perplexity"),
        task(
            "generate",
            sentences,
            "generate_until",
            "{{start}}",
            " {{end}}",
            "exact_match",
            generation_kwargs=greedy,
        ),
        task(
            "rolling",
            [{"text": text} for text in TEXTS],
            "loglikelihood_rolling",
            "",
            "{{text}}",
            "word_perplexity bits_per_byte",
        ),
    ]
