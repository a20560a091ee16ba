use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::image::library::Description;

fn planned_in(folder: &Path, text: &str) -> Result<Stage> {
    fs::write(folder.join("Dockerfile"), text).unwrap();
    let options = Dockerfile {
        context: Some(folder.into()),
        file: None,
        arguments: vec![("GIVEN".into(), "given".into())],
        target: None,
        no_cache: false,
    };
    plan(&options, None, folder, &|name| {
        ensure!(name != "absent", "there is no such image");
        let base = Description { cmd: Some(vec!["sh".into()]), ..Description::default() };
        Ok(Stage::new(base, name.into()))
    })
}

fn planned(text: &str) -> Result<Stage> {
    planned_in(tempfile::tempdir().unwrap().path(), text)
}

fn commands(stage: &Stage) -> Vec<&str> {
    let programs = stage.steps.iter().filter_map(|step| match &step.action {
        Action::Run(Run { program: Program::Argv(argv), .. }) => argv.last(),
        Action::Run(Run { program: Program::Script(script), .. }) => Some(script),
        Action::Copy(_) => None,
    });
    programs.map(String::as_str).collect()
}

const USUAL: &str = r#"# syntax=docker/dockerfile:1
ARG TAG=1 GIVEN=default
FROM absent AS unused
from base:${TAG} as Early
ARG GIVEN
env A="a b" \
    # A comment between lines.

    PATH=/$GIVEN B=$TAG
ENV OLD the $A form
WORKDIR /srv
FROM early
WORKDIR ../$GIVEN/./a
RUN echo $(( 1 << 2 )) \
  && cat >a <<ONE && cat << 'TWO'
# $A
ONE
TWO
RUN <<-END
	#!/bin/awk -f
	END
ENTRYPOINT ["run", "it"]
"#;

#[test]
fn a_usual_file_gives_its_steps_and_settings_however_it_was_saved() {
    let stage = planned(USUAL).unwrap();
    let shell = "echo $(( 1 << 2 ))   && cat >a <<ONE && cat << 'TWO'\n# $A\nONE\nTWO";
    assert_eq!(commands(&stage), [shell, "#!/bin/awk -f\n"]);
    let env = serde_json::json!({"A": "a b", "B": "", "OLD": "the a b form", "PATH": "/given"});
    assert_eq!(serde_json::json!(stage.image.env), env);
    assert_eq!(stage.first_key, "base:1");
    assert_eq!(stage.image.cwd.as_deref(), Some("/given/a"));
    assert_eq!(stage.image.command(), ["run", "it"]);
    let from_windows = format!("\u{feff}{}", USUAL.replace('\n', "\r\n"));
    assert_eq!(planned(&from_windows).unwrap().key(), stage.key());
}

#[test]
fn a_key_follows_what_its_step_depends_on_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let keys = |last: &str, file: &str, contents: &str| {
        fs::write(folder.path().join(file), contents).unwrap();
        let text = format!("FROM base\nRUN first\nCOPY *.txt /\n{last}\n");
        let stage = planned_in(folder.path(), &text).unwrap();
        stage.steps.iter().map(|step| step.key.clone()).collect::<Vec<_>>()
    };
    let first = keys("RUN last", "a.txt", "1");
    let kept = |keys: Vec<String>| keys.iter().zip(&first).filter(|(new, old)| new == old).count();
    assert_eq!(kept(keys("\n# A note.\nRUN last", "other", "2")), 3);
    assert_eq!(kept(keys("RUN changed", "a.txt", "1")), 2);
    assert_eq!(kept(keys("ENV A=1\nRUN last", "a.txt", "1")), 2);
    assert_eq!(kept(keys("RUN last", "a.txt", "2")), 1);
}

#[test]
fn what_cannot_be_built_is_refused_by_name_and_line() {
    for (line, cause) in [
        ("ONBUILD RUN make", "ONBUILD RUN make: this instruction is not supported"),
        ("RUN --mount=type=ssh git pull", "`ssh` is not supported"),
        ("RUN --security=insecure true", "`security` is not supported"),
        ("COPY --parents . /", "`parents` is not supported"),
        ("COPY --chmod=u+x . /", "chmod is octal"),
        ("COPY ../../etc/passwd /", "is not there"),
        ("ADD https://example.com/a /", "a URL is not supported"),
        ("FROM --platform=linux/arm64 base", "linux/arm64"),
        ("RUN cat <<END", "ends its here-document"),
        ("FETCH a", "unknown instruction"),
    ] {
        let error = format!("{:#}", planned(&format!("FROM base\n\n{line}\n")).unwrap_err());
        assert!(error.contains("line 3") && error.contains(cause), "{error}");
    }
}

#[test]
fn variables_cannot_fill_the_memory() {
    let doubled = format!("FROM base\nENV A=a\n{}", "ENV A=$A$A\n".repeat(40));
    assert!(format!("{:#}", planned(&doubled).unwrap_err()).contains("over 256 KiB"));
    let repeated = format!("FROM base\nVOLUME {}", "$PATH ".repeat(9999));
    assert!(format!("{:#}", planned(&repeated).unwrap_err()).contains("over 2048 times"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_text_gives_a_plan_or_an_error(words in vec(select(&[
        "\nFROM ", "\nRUN ", "\nCOPY ", "\nADD ", "\nENV ", "\nARG ", "\nCMD ", "\nSHELL ", "\nVOLUME ",
        "\nWORKDIR ", " ", "\n", "\r", "\\", "a", "é", "=", ".", "0", " AS a", "<<", "<<-a", "$", "${", "}",
        "\"", "'", "[", "]", "#", "--from=", "--mount=target=", ",",
    ][..]), 0..24)) {
        if let Ok(stage) = planned(&format!("FROM base{}", words.concat())) {
            prop_assert!(stage.steps.iter().all(|step| step.label.starts_with("line ")));
        }
    }
}
