"""Contract types for import-linter, whose own cannot match a prefix such as `_*` or find every module cycle."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, fields, output


class PublicAPIContract(Contract):
    """No source module imports a module with an underscore component, unless it is inside that source module."""

    source_modules = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        violations = []
        for source in self.source_modules:
            own_modules = {source} | graph.find_descendants(source)
            for importer in sorted(own_modules):
                for imported in sorted(graph.find_modules_directly_imported_by(importer) - own_modules):
                    if "._" in imported:
                        violations.append(f"{importer} imports {imported}")
        return ContractCheck(kept=not violations, metadata={"violations": violations})

    def render_broken_contract(self, check):
        for violation in check.metadata["violations"]:
            output.print_error(violation)


class AcyclicModulesContract(Contract):
    """No module imports itself through others. Lazy imports and those under `TYPE_CHECKING` count."""

    def check(self, graph, verbose):
        imports = {module: graph.find_modules_directly_imported_by(module) for module in sorted(graph.modules)}
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" imports ".join(reversed(check.metadata["cycle"])))
