"""A hub gives tasks to three specialists, gets their answers back as results, and answers the user itself."""

from _demo import make_model, print_turn

from gravity import Agent
from gravity.patterns import supervisor
from gravity.testing import call

trains = Agent("Trains", description="Finds trains.", instructions="One leaves at 9:04.", model=make_model("The 9:04."))
hotels = Agent(
    "Hotels", description="Finds hotels.", instructions="The Astra has rooms.", model=make_model("The Astra.")
)
weather = Agent("Weather", description="Gives forecasts.", instructions="It will rain.", model=make_model("Rain."))
hub = Agent(
    "Hub",
    instructions="Plan the trip. Ask your specialists, then sum up.",
    model=make_model(
        [
            call("transfer_to_trains", reason="A train to Lyon on Friday"),
            call("transfer_to_hotels", reason="A room in Lyon on Friday"),
            call("transfer_to_weather", reason="Lyon on Friday"),
        ],
        "Take the 9:04, stay at the Astra, and bring an umbrella.",
    ),
)
team = supervisor(hub, [trains, hotels, weather])

print(team.diagram())
print_turn(
    team.run_sync("Plan my Friday in Lyon."), expected_path=["Hub", "Trains", "Hub", "Hotels", "Hub", "Weather", "Hub"]
)
