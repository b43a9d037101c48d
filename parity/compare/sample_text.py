"""A text on which to measure a model: narrative, exposition, instructions, dialogue, arithmetic and code."""

TEXT = """\
The ferry left at ten past six, and Marta Oyelaran was not on it. She stood at the end of the pier with a suitcase in \
one hand and a paper bag of oranges in the other, and watched its lights grow small. The man in the ticket office had \
already pulled down his shutter. When she knocked, he raised it an inch and told her that there would be nothing else \
until Thursday, unless the wind dropped, and that the wind was not going to drop.

"Is there a hotel?" she asked.

"There was," he said. "My sister has a room over the bakery. You won't sleep past four, but you'll be warm."

So she stayed. On the first morning she carried trays because nobody else was free to carry them, and on the second \
she was shown how to fold the dough. By Thursday the sea was as flat as a plate. She heard the ferry sound its horn \
twice, looked at the clock, and went on counting loaves.

Why the seasons change

Many people believe that summer is warm because the Earth is then closer to the Sun. In fact the Earth is closest in \
early January, when it is winter in Europe and North America. The real cause is the tilt of its axis, which is about \
23.4 degrees. For half of the year the northern hemisphere leans towards the Sun, so that light strikes the ground \
more steeply and the days are longer. Six months later it leans away, and the southern hemisphere has its turn. Oceans \
take a long time to heat and to cool, which is why the hottest weeks usually come a month or more after the longest \
day, and why coastal towns have milder winters than cities far inland.

Lentil soup, for four

1. Chop one onion, two carrots and a stick of celery, and cook them gently in olive oil for ten minutes.
2. Add two cloves of garlic, a teaspoon of cumin and 250 grams of red lentils, and stir for a minute.
3. Pour in a litre of stock, bring it to the boil, and simmer for 25 minutes, until the lentils fall apart.
4. Season with salt, pepper and the juice of half a lemon. It keeps for three days in the refrigerator.

Question: A train travels 180 kilometres in two and a quarter hours. It then waits for 15 minutes, and covers another \
120 kilometres at the same speed. How long does the whole journey take?

Answer: The speed is 180 / 2.25 = 80 kilometres an hour. The second part therefore takes 120 / 80 = 1.5 hours. Adding \
the wait gives 2.25 + 0.25 + 1.5 = 4 hours in all.

The following function finds the position of a value in a sorted list. Each comparison halves the range that is left, \
so a million items need no more than twenty steps.

def find(items, value):
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        if items[middle] < value:
            low = middle + 1
        else:
            high = middle
    if low < len(items) and items[low] == value:
        return low
    raise ValueError(f"{value!r} is not in the list")

To list the customers who spent the most last year, join the two tables and group the rows:

SELECT c.name, SUM(o.total) AS spent
FROM customers AS c JOIN orders AS o ON o.customer_id = c.id
WHERE o.placed_on >= '2023-01-01' AND o.placed_on < '2024-01-01'
GROUP BY c.name ORDER BY spent DESC LIMIT 10;

Dear Mr. Lindqvist,

Thank you for your letter of 14 March about the leak in the kitchen ceiling. A plumber will call on Tuesday between \
nine and twelve. If that time does not suit you, please telephone the office and we will arrange another. We will of \
course pay for the repair and for repainting, but damage to your own furniture is a matter for your insurer. I am \
sorry that it has taken us so long to reply.

Printing and its consequences

Before the middle of the fifteenth century, nearly every book in Europe was copied by hand. A scribe might spend a \
year on a single Bible, and each copy introduced mistakes of its own. Movable type, which had been used in China and \
Korea long before, changed this within two generations. Presses opened in Venice, Paris and London; prices fell; and \
scholars in different countries could at last refer to the same page of the same edition. Governments and churches \
soon found that an argument, once printed, was very hard to call back. Historians still disagree about how much of \
what followed was caused by the press, and how much it merely hastened.

The town council voted on Monday, by seven to four, to close the high street to cars on Saturdays for a trial of six \
months. Shopkeepers are divided. Some expect more customers on foot, while others fear that people will drive to the \
retail park instead. "We have been talking about this for eleven years," the mayor said. "It is time that we found \
out."

A vaccine shows the immune system a harmless piece of a virus or bacterium. White blood cells that happen to recognise \
it multiply, and some of them remain for years as memory cells. If the real infection arrives later, they produce \
antibodies within days rather than weeks, often before the person feels ill at all.

Il pleuvait depuis le matin, et personne ne voulait sortir. Mi abuela decía que la paciencia es la mitad del trabajo. \
Der Zug nach Hamburg fährt heute von Gleis sieben.

User: My laptop gets very hot and the fan is loud, even when I am only reading. What should I try first?
Assistant: Start by opening the task manager and sorting by processor use, since one stuck program is the most common \
cause. If nothing stands out, check that the vents are not blocked by dust or by a soft surface such as a bed. If it \
is still hot after that, the fan or the thermal paste may need to be replaced.
"""
